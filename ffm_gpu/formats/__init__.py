"""Model files: ours, and those of other programs.

model_file   what ours holds: a header and named tensors
tensors      the safetensors container around them, and its checksum
mapping      a memory map that notices when its file is overwritten
peers        the binary models of libffm and xLearn, and which program wrote a file
"""

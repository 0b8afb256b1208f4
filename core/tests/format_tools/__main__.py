"""`python -m format_tools OUTPUT LLAMA_CPP_SOURCE`, with llama.cpp's programs on the path."""

import shutil
import sys
from pathlib import Path

from format_tools import llama_cpp, safetensors_formats

output, source = map(Path, sys.argv[1:])
shutil.rmtree(output, ignore_errors=True)
output.mkdir(parents=True)
safetensors_formats.write_all(output)
llama_cpp.write_all(output, source)

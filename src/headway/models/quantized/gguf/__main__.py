import sys
from pathlib import Path

from headway.errors import SetupError
from headway.models.quantized.gguf.convert import convert

try:
    convert([Path(each) for each in sys.argv[2:]], Path(sys.argv[1]))
except SetupError as error:
    sys.exit(" ".join(str(error).split()))

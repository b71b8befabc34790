"""The dtypes of the op language. The generator reads this too, so it imports nothing."""

CUDA_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "float16": "opweld::Half",
    "bfloat16": "opweld::BFloat16",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "opweld::Float8E4M3",
    "float8_e5m2": "opweld::Float8E5M2",
}
DTYPE_NAMES = tuple(CUDA_TYPES)
FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")
"""The dtypes that carry a gradient."""
FLOAT8_NAMES = ("float8_e4m3fn", "float8_e5m2")

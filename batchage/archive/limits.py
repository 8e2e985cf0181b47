"""What batchage refuses to read. docs/inputs.md states these."""

MAX_FILE_BYTES = 512 * 2**20  # an image, also after unzipping or inflating
MAX_PIXELS = 100_000_000
MAX_INNER_ZIP_BYTES = 1024 * 2**20
MAX_ZIP_DEPTH = 3
MAX_ZIP_MEMBERS = 1_000_000
MAX_SECONDS_A_FILE = 120
MIN_SIDE = 128  # pixels

#pragma once

#include <torch/all.h>
// Besides Python, this brings <math.h>, without which a plain `exp(x)` would compute in double.
#include <torch/csrc/python_headers.h>

#include <slim/python.h>

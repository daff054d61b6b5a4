#pragma once

#include <torch/all.h>
// Besides Python, this brings <math.h> and <stdlib.h>, which decide what a plain `abs(x)` means.
#include <torch/csrc/python_headers.h>

#include <slim/python.h>

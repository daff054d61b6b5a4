// What nearly every source needs of ATen. The operators and the rarer parts are chosen for each source.
#ifndef FUSEWRIGHT_SLIM_CORE_H
#define FUSEWRIGHT_SLIM_CORE_H

// Makes torch's own headers ask for single operators, and not for all of them.
#define AT_PER_OPERATOR_HEADERS

#include <ATen/Device.h>
#include <ATen/DimVector.h>
#include <ATen/Dispatch.h>
#include <ATen/Formatting.h>
#include <ATen/Tensor.h>
#include <ATen/TracerMode.h>
#include <ATen/core/Generator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Reduction.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

// Sources rely on getting these through torch. Add none that torch's own headers lack.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>
#include <stdlib.h>  // without it, a plain `abs(x)` would round to an integer

#endif

// These hold every pybind11 caster of the real <torch/extension.h>.
#ifndef FUSEWRIGHT_SLIM_BINDING_H
#define FUSEWRIGHT_SLIM_BINDING_H

#include <slim/core.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#endif

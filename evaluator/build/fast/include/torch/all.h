#pragma once

#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/version.h>

#include <slim/frontend.h>

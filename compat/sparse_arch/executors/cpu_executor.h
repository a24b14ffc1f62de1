#pragma once

#include "sparch/devices.h"
#include "sparse_arch/executors/executor.h"

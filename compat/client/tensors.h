#pragma once

#include "sparch/tensors.h"

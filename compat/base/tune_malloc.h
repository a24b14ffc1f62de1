#pragma once

#include "sparch/tune_malloc.h"

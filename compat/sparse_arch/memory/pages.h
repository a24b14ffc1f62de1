#pragma once

#include "sparch/memory.h"

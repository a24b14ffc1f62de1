#pragma once

#include "sparch/limits.h"

#pragma once

#include "sparch/options.h"

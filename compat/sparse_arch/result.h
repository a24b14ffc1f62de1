#pragma once

#include "sparch/result.h"

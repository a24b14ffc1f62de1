#pragma once

#include "sparch/data_type.h"

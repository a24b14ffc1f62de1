#pragma once

#include "sparch/context.h"

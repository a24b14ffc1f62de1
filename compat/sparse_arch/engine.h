#pragma once

#include "sparch/engine.h"

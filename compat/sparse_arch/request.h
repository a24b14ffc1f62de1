#pragma once

#include "sparch/request.h"

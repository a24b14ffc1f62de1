#pragma once

#include "sparch/request_builder.h"

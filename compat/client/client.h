#pragma once

#include "sparch/client.h"

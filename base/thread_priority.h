// A new thread inherits the priority of the thread that starts it, and without privileges no thread
// can raise its priority again. So a low-priority thread must not start threads that serve
// requests.
#pragma once

namespace sparch {

// Makes the calling thread `niceness` steps nicer than the main thread, and keeps it from
// preempting others, as far as the system allows. At 10 it gets a tenth of a busy core, and at 19 a
// seventieth.
void SetLowPriority(int niceness);

// Returns true if the calling thread has a lower priority than the main thread.
bool HasLowPriority();

}  // namespace sparch

; A pool of threads with the interface of TVMBackendParallelLaunch. threads.py says why it is not TVM's own.
; Thread 0 is the caller, and thread i takes share i of a loop, so that its data stays in that core's cache.

%Line = type [128 x i8]  ; a ticket, or a counter of TVM's barrier, on cache lines of its own
%Group = type { ptr, i32 }  ; TVMParallelGroupEnv: the barrier's counters, and the number of shares
%Loop = type { i64, ptr, ptr, %Group }  ; its ticket, task, data and group, which one cache line brings to a worker
%Bed = type { i64, i32, [14 x i64] }  ; the last ticket before a worker started, whether it sleeps, and a semaphore

@wanted = internal global i32 1
@started = internal global i32 1
@busy = internal global i32 0
@error = internal global ptr null, align 128
@loop = internal global %Loop zeroinitializer, align 128
@beds = internal global [1024 x %Bed] zeroinitializer, align 128
@claims = internal global [1024 x %Line] zeroinitializer, align 128  ; for each share, the last ticket taken
@ends = internal global [1024 x %Line] zeroinitializer, align 128  ; and the last finished
@cores = internal global [1024 x %Line] zeroinitializer, align 128  ; for each core, the last ticket seen there
@launch_name = internal constant [27 x i8] c"__TVMBackendParallelLaunch\00"

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_getcpu()
declare i32 @sched_setaffinity(i32, i64, ptr)
declare i32 @sched_yield()
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_post(ptr)
declare i32 @sem_wait(ptr)
declare ptr @memset(ptr, i32, i64)
declare i32 @TVMFFIEnvModRegisterContextSymbol(ptr, ptr)
declare void @TVMFFIErrorMoveFromRaised(ptr)
declare void @TVMFFIErrorSetRaised(ptr)
declare i32 @TVMFFIObjectDecRef(ptr)

; Modules that are loaded from now on run their parallel loops here.
define i32 @__tvm_ffi_register(ptr %self, ptr %args, i32 %count, ptr %result) {
  %status = call i32 @TVMFFIEnvModRegisterContextSymbol(ptr @launch_name, ptr @launch)
  ret i32 %status
}

define i32 @__tvm_ffi_resize(ptr %self, ptr %args, i32 %count, ptr %result) {
  %first = getelementptr i8, ptr %args, i64 8
  %wide = load i64, ptr %first
  %threads = trunc i64 %wide to i32
  store atomic i32 %threads, ptr @wanted monotonic, align 4
  ret i32 0
}

; For the child of a fork, which has none of the workers.
define i32 @__tvm_ffi_forget(ptr %self, ptr %args, i32 %count, ptr %result) {
  store i32 1, ptr @started
  store i32 0, ptr @busy
  store ptr null, ptr @error
  ret i32 0
}

; A caller that finds the pool busy runs its whole loop itself.
define internal i32 @launch(ptr %task, ptr %data, i32 %ignored) {
entry:
  %one = alloca %Group
  %counter = alloca i32
  %was = atomicrmw xchg ptr @busy, i32 1 acquire
  %is_free = icmp eq i32 %was, 0
  br i1 %is_free, label %together, label %alone
alone:
  store i32 0, ptr %counter
  call void @describe(ptr %one, ptr %counter, i32 1)
  %status = call i32 %task(i32 0, ptr %one, ptr %data)
  ret i32 %status
together:
  %threads = call i32 @grow()
  %barrier = alloca %Line, i32 %threads
  %lines = zext i32 %threads to i64
  %bytes = mul i64 %lines, 128
  call ptr @memset(ptr %barrier, i32 0, i64 %bytes)
  %ticket = call i64 @next_ticket(i32 %threads)
  store ptr %task, ptr getelementptr (%Loop, ptr @loop, i32 0, i32 1)
  store ptr %data, ptr getelementptr (%Loop, ptr @loop, i32 0, i32 2)
  call void @describe(ptr getelementptr (%Loop, ptr @loop, i32 0, i32 3), ptr %barrier, i32 %threads)
  call i1 @shares_core(i64 %ticket)
  store atomic i64 %ticket, ptr @loop seq_cst, align 8
  br label %next
next:
  %i = phi i32 [1, %together], [%after, %wake]
  %is_worker = icmp slt i32 %i, %threads
  br i1 %is_worker, label %wake, label %own
wake:
  call void @rouse(i32 %i)
  %after = add i32 %i, 1
  br label %next
own:
  call void @run_share(i32 0, i64 %ticket)
  br label %check
check:
  %spins = phi i32 [0, %own], [%more, %wait], [%more, %help]
  %is_done = call i1 @have_ended(i64 %ticket, i32 %threads)
  br i1 %is_done, label %done, label %wait
wait:
  %more = call i32 @spin(i32 %spins, i32 0)
  %is_late = icmp eq i32 %more, 64  ; after one yield, for a worker on this very core
  br i1 %is_late, label %help, label %check
help:
  call void @take_over(i64 %ticket, i32 %threads)
  br label %check
done:
  %error = atomicrmw xchg ptr @error, ptr null monotonic
  store atomic i32 0, ptr @busy release, align 4
  %is_right = icmp eq ptr %error, null
  br i1 %is_right, label %right, label %wrong
right:
  ret i32 0
wrong:
  call void @TVMFFIErrorSetRaised(ptr %error)
  call i32 @TVMFFIObjectDecRef(ptr %error)
  ret i32 -1
}

; The shares' lines arrive together, where each worker would wait its turn at one counter.
define internal i1 @have_ended(i64 %ticket, i32 %threads) {
entry:
  br label %next
next:
  %i = phi i32 [0, %entry], [%after, %next]
  %so_far = phi i1 [true, %entry], [%all, %next]
  %end = getelementptr %Line, ptr @ends, i32 %i
  %last = load atomic i64, ptr %end acquire, align 8
  %has_ended = icmp eq i64 %last, %ticket
  %all = and i1 %so_far, %has_ended
  %after = add i32 %i, 1
  %is_share = icmp slt i32 %after, %threads
  br i1 %is_share, label %next, label %leave
leave:
  ret i1 %all
}

; Notes this thread's core, and says whether another thread of the loop has been there.
define internal i1 @shares_core(i64 %ticket) {
  %core = call i32 @sched_getcpu()
  %known = and i32 %core, 1023
  %line = getelementptr %Line, ptr @cores, i32 %known
  %last = atomicrmw xchg ptr %line, i64 %ticket monotonic
  %is_shared = icmp eq i64 %last, %ticket
  ret i1 %is_shared
}

; Linux may leave two spinning threads on one core. This one goes to any that neither this loop nor the last has used,
; which fails if there is none, and is then as free as before.
define internal void @move_away(i64 %ticket) {
entry:
  %allowed = alloca i1024
  %unused = alloca i1024
  %status = call i32 @sched_getaffinity(i32 0, i64 128, ptr %allowed)
  %is_known = icmp eq i32 %status, 0
  br i1 %is_known, label %next, label %leave
next:
  %i = phi i64 [0, %entry], [%after, %next]
  %line = getelementptr %Line, ptr @cores, i64 %i
  %last = load atomic i64, ptr %line monotonic, align 8
  %age = sub i64 %ticket, %last
  %is_recent = icmp slt i64 %age, 98304  ; a loop and a half
  %was_seen = icmp ne i64 %last, 0
  %is_used = and i1 %is_recent, %was_seen
  %used = zext i1 %is_used to i8
  %bit = trunc i64 %i to i8
  %place = and i8 %bit, 7
  %mask = shl i8 %used, %place
  %others = xor i8 %mask, -1
  %byte = lshr i64 %i, 3
  %is_first = icmp eq i8 %place, 0
  %source = select i1 %is_first, ptr %allowed, ptr %unused
  %from = getelementptr i8, ptr %source, i64 %byte
  %to = getelementptr i8, ptr %unused, i64 %byte
  %before = load i8, ptr %from
  %kept = and i8 %before, %others
  store i8 %kept, ptr %to
  %after = add i64 %i, 1
  %is_core = icmp ult i64 %after, 1024
  br i1 %is_core, label %next, label %move
move:
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %unused)
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %allowed)
  call i1 @shares_core(i64 %ticket)
  br label %leave
leave:
  ret void
}

; A worker whose core is taken, as by OpenMP's spinning threads, would start milliseconds late, so the caller runs what
; nobody has begun. Its own share has ended by then, so none of those waits at a barrier.
define internal void @take_over(i64 %ticket, i32 %threads) {
entry:
  br label %next
next:
  %i = phi i32 [1, %entry], [%after, %try]
  %is_share = icmp slt i32 %i, %threads
  br i1 %is_share, label %try, label %leave
try:
  call void @run_unclaimed(i32 %i, i64 %ticket)
  %after = add i32 %i, 1
  br label %next
leave:
  ret void
}

define internal void @run_unclaimed(i32 %i, i64 %ticket) {
entry:
  %claim = getelementptr %Line, ptr @claims, i32 %i
  %last = atomicrmw umax ptr %claim, i64 %ticket acq_rel
  %is_ours = icmp ult i64 %last, %ticket
  br i1 %is_ours, label %run, label %leave
run:
  call void @run_share(i32 %i, i64 %ticket)
  br label %leave
leave:
  ret void
}

; A ticket counts the loops, and has this one's threads in its low 16 bits, for a worker that takes no part in it.
define internal i64 @next_ticket(i32 %threads) {
  %last = load atomic i64, ptr @loop monotonic, align 8
  %filled = or i64 %last, 65535
  %count = add i64 %filled, 1
  %low = zext i32 %threads to i64
  %ticket = or i64 %count, %low
  ret i64 %ticket
}

; A yield takes longer than a cache line does to arrive, but the thread that is awaited may need this core.
define internal i32 @spin(i32 %spins, i32 %patience) {
entry:
  %more = add i32 %spins, 1
  %phase = and i32 %more, 63
  %is_due = icmp eq i32 %phase, 0
  %is_long = icmp ugt i32 %more, %patience
  %is_turn = and i1 %is_due, %is_long
  br i1 %is_turn, label %yield, label %stay
yield:
  call i32 @sched_yield()
  ret i32 %more
stay:
  call void @pause()
  ret i32 %more
}

define internal void @rouse(i32 %i) {
entry:
  %flag = getelementptr %Bed, ptr @beds, i32 %i, i32 1
  %state = load atomic i32, ptr %flag seq_cst, align 4
  %is_awake = icmp eq i32 %state, 0
  br i1 %is_awake, label %leave, label %post
post:
  store atomic i32 0, ptr %flag seq_cst, align 4
  %semaphore = getelementptr %Bed, ptr @beds, i32 %i, i32 2
  call i32 @sem_post(ptr %semaphore)
  br label %leave
leave:
  ret void
}

define internal void @describe(ptr %group, ptr %barrier, i32 %shares) {
  store ptr %barrier, ptr %group
  %field = getelementptr %Group, ptr %group, i32 0, i32 1
  store i32 %shares, ptr %field
  ret void
}

; Starts the workers that are missing, as far as the system allows, and returns the number of threads to use.
define internal i32 @grow() {
entry:
  %handle = alloca ptr
  %wanted = load atomic i32, ptr @wanted monotonic, align 4
  br label %next
next:
  %i = load i32, ptr @started
  %is_short = icmp slt i32 %i, %wanted
  br i1 %is_short, label %prepare, label %enough
prepare:
  %bed = getelementptr %Bed, ptr @beds, i32 %i
  %ticket = load atomic i64, ptr @loop monotonic, align 8
  store i64 %ticket, ptr %bed
  %semaphore = getelementptr %Bed, ptr %bed, i32 0, i32 2
  %unprepared = call i32 @sem_init(ptr %semaphore, i32 0, i32 0)
  %is_prepared = icmp eq i32 %unprepared, 0
  br i1 %is_prepared, label %start, label %refused
start:
  %number = inttoptr i32 %i to ptr
  %unstarted = call i32 @pthread_create(ptr %handle, ptr null, ptr @work, ptr %number)
  %is_started = icmp eq i32 %unstarted, 0
  br i1 %is_started, label %count, label %refused
count:
  %more = add i32 %i, 1
  store i32 %more, ptr @started
  br label %next
refused:
  ret i32 %i
enough:
  ret i32 %wanted
}

; Waking a thread takes longer than a small kernel, so a worker spins for some milliseconds before it sleeps.
; It says so before its last look at the ticket, and the caller looks after writing one, so no call is missed.
define internal ptr @work(ptr %number) {
entry:
  %i = ptrtoint ptr %number to i32
  %bed = getelementptr %Bed, ptr @beds, i32 %i
  %flag = getelementptr %Bed, ptr %bed, i32 0, i32 1
  %semaphore = getelementptr %Bed, ptr %bed, i32 0, i32 2
  %first = load i64, ptr %bed
  br label %poll
poll:
  %served = phi i64 [%first, %entry], [%served, %spin], [%served, %rise], [%ticket, %run]
  %spins = phi i32 [0, %entry], [%more, %spin], [0, %rise], [0, %run]
  %ticket = load atomic i64, ptr @loop acquire, align 8
  %is_called = call i1 @calls(i64 %ticket, i64 %served, i32 %i)
  br i1 %is_called, label %look, label %spin
spin:
  %more = call i32 @spin(i32 %spins, i32 256)
  %is_idle = icmp eq i32 %more, 262144
  br i1 %is_idle, label %lie_down, label %poll
lie_down:
  store atomic i32 1, ptr %flag seq_cst, align 4
  %latest = load atomic i64, ptr @loop seq_cst, align 8
  %is_called_late = call i1 @calls(i64 %latest, i64 %served, i32 %i)
  br i1 %is_called_late, label %rise, label %sleep
sleep:
  call i32 @sem_wait(ptr %semaphore)
  br label %rise
rise:
  store atomic i32 0, ptr %flag seq_cst, align 4
  br label %poll
look:
  %is_shared = call i1 @shares_core(i64 %ticket)
  br i1 %is_shared, label %move, label %run
move:
  call void @move_away(i64 %ticket)
  br label %run
run:
  call void @run_unclaimed(i32 %i, i64 %ticket)
  br label %poll
}

define internal i1 @calls(i64 %ticket, i64 %served, i32 %i) {
  %is_new = icmp ne i64 %ticket, %served
  %low = trunc i64 %ticket to i32
  %threads = and i32 %low, 65535
  %takes_part = icmp slt i32 %i, %threads
  %is_called = and i1 %is_new, %takes_part
  ret i1 %is_called
}

; An error belongs to the thread that raised it, so one of them is kept for the caller.
define internal void @run_share(i32 %i, i64 %ticket) {
entry:
  %slot = alloca ptr
  %task = load ptr, ptr getelementptr (%Loop, ptr @loop, i32 0, i32 1)
  %data = load ptr, ptr getelementptr (%Loop, ptr @loop, i32 0, i32 2)
  %status = call i32 %task(i32 %i, ptr getelementptr (%Loop, ptr @loop, i32 0, i32 3), ptr %data)
  %is_right = icmp eq i32 %status, 0
  br i1 %is_right, label %finish, label %keep
keep:
  call void @TVMFFIErrorMoveFromRaised(ptr %slot)
  %error = load ptr, ptr %slot
  %earlier = atomicrmw xchg ptr @error, ptr %error acq_rel
  call i32 @TVMFFIObjectDecRef(ptr %earlier)
  br label %finish
finish:
  %end = getelementptr %Line, ptr @ends, i32 %i
  store atomic i64 %ticket, ptr %end release, align 8
  ret void
}

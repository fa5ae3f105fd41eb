; A pool of threads with the interface of TVMBackendParallelLaunch. threads.py says why it is not TVM's own.
; Thread 0 is the caller, and thread i always takes share i of a loop, so that its data stays in that core's cache.

%Line = type [128 x i8]  ; a semaphore, or a counter of TVM's barrier, on cache lines of its own
%Group = type { ptr, i32 }  ; TVMParallelGroupEnv: the barrier's counters, and the number of shares

@wanted = internal global i32 1
@started = internal global i32 1
@busy = internal global i32 0
@task = internal global ptr null
@data = internal global ptr null
@error = internal global ptr null
@group = internal global %Group zeroinitializer
@unfinished = internal global i32 0, align 128
@signals = internal global [1024 x %Line] zeroinitializer, align 128
@launch_name = internal constant [27 x i8] c"__TVMBackendParallelLaunch\00"

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @sched_yield()
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_post(ptr)
declare i32 @sem_trywait(ptr)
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
  store ptr %task, ptr @task
  store ptr %data, ptr @data
  store i32 %threads, ptr @unfinished
  %barrier = alloca %Line, i32 %threads
  %lines = zext i32 %threads to i64
  %bytes = mul i64 %lines, 128
  call ptr @memset(ptr %barrier, i32 0, i64 %bytes)
  call void @describe(ptr @group, ptr %barrier, i32 %threads)
  br label %next
next:
  %i = phi i32 [1, %together], [%after, %wake]
  %is_worker = icmp slt i32 %i, %threads
  br i1 %is_worker, label %wake, label %own
wake:
  %signal = getelementptr %Line, ptr @signals, i32 %i
  call i32 @sem_post(ptr %signal)
  %after = add i32 %i, 1
  br label %next
own:
  call void @run_share(i32 0)
  br label %check
check:
  %left = load atomic i32, ptr @unfinished acquire, align 4
  %is_done = icmp eq i32 %left, 0
  br i1 %is_done, label %done, label %wait
wait:
  call i32 @sched_yield()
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
  %signal = getelementptr %Line, ptr @signals, i32 %i
  %unprepared = call i32 @sem_init(ptr %signal, i32 0, i32 0)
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
define internal ptr @work(ptr %number) {
entry:
  %i = ptrtoint ptr %number to i32
  %signal = getelementptr %Line, ptr @signals, i32 %i
  br label %poll
poll:
  %spins = phi i32 [0, %entry], [%more, %spin], [0, %run]
  %missed = call i32 @sem_trywait(ptr %signal)
  %is_called = icmp eq i32 %missed, 0
  br i1 %is_called, label %run, label %spin
spin:
  call i32 @sched_yield()
  %more = add i32 %spins, 1
  %is_idle = icmp eq i32 %more, 30000
  br i1 %is_idle, label %sleep, label %poll
sleep:
  %interrupted = call i32 @sem_wait(ptr %signal)
  %is_woken = icmp eq i32 %interrupted, 0
  br i1 %is_woken, label %run, label %sleep
run:
  call void @run_share(i32 %i)
  br label %poll
}

; An error belongs to the thread that raised it, so one of them is kept for the caller.
define internal void @run_share(i32 %i) {
entry:
  %slot = alloca ptr
  %task = load ptr, ptr @task
  %data = load ptr, ptr @data
  %status = call i32 %task(i32 %i, ptr @group, ptr %data)
  %is_right = icmp eq i32 %status, 0
  br i1 %is_right, label %finish, label %keep
keep:
  call void @TVMFFIErrorMoveFromRaised(ptr %slot)
  %error = load ptr, ptr %slot
  %earlier = atomicrmw xchg ptr @error, ptr %error acq_rel
  call i32 @TVMFFIObjectDecRef(ptr %earlier)
  br label %finish
finish:
  atomicrmw sub ptr @unfinished, i32 1 release
  ret void
}

//! Fork and join with a cost of well under a microsecond: while a program runs, its threads do not sleep.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use foveate_engine::{Error, Result};

use crate::float_mode::FlushToZero;
use crate::memory::Buffer;

type Job<'a> = &'a dyn Fn(usize, &mut Buffer);

/// A value aligned to cache lines of its own, against false sharing.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

#[derive(Default)]
struct Worker {
    /// The tasks that it has yet to take: the next in the low half, the end in the high half.
    tasks: CachePadded<AtomicU64>,
    scratch: CachePadded<Mutex<Buffer>>,
}

/// What the threads share.
#[derive(Default)]
pub struct ThreadPool {
    workers: Vec<Worker>,
    /// The current [`Job`].
    job: AtomicPtr<()>,
    round: CachePadded<AtomicUsize>,
    unfinished: CachePadded<AtomicUsize>,
    working: AtomicBool,
    failed: AtomicBool,
}

/// The threads of a device. The caller's own is the first.
pub struct ThreadPoolOwner {
    thread_pool: ThreadPool,
    worker_threads: Option<rayon::ThreadPool>,
}

impl ThreadPoolOwner {
    pub fn new(count: usize) -> Result<Self> {
        let worker_threads =
            (count > 1).then(|| rayon::ThreadPoolBuilder::new().num_threads(count - 1).build());
        let worker_threads =
            worker_threads.transpose().map_err(|error| Error::Device(format!("no threads: {error}")))?;
        let workers = (0..count).map(|_| Worker::default()).collect();
        Ok(Self { thread_pool: ThreadPool { workers, ..ThreadPool::default() }, worker_threads })
    }

    pub fn count(&self) -> usize {
        self.thread_pool.size()
    }

    /// Runs `work` with the other threads standing by for [`ThreadPool::run`].
    pub fn scope(&mut self, work: impl FnOnce(&ThreadPool)) {
        struct StopGuard<'a>(&'a ThreadPool);
        impl Drop for StopGuard<'_> {
            fn drop(&mut self) {
                self.0.working.store(false, Release);
            }
        }

        let thread_pool = &self.thread_pool;
        let lead = || {
            let _guards = (StopGuard(thread_pool), FlushToZero::new());
            work(thread_pool);
        };
        thread_pool.working.store(true, Release);
        match &self.worker_threads {
            None => lead(),
            Some(worker_threads) => worker_threads.in_place_scope(|scope| {
                scope.spawn_broadcast(|_, context| thread_pool.run_worker(context.index() + 1));
                lead();
            }),
        }
    }
}

impl ThreadPool {
    pub fn size(&self) -> usize {
        self.workers.len()
    }

    /// Calls `job` with each task's number and some thread's scratch memory, and waits for them all.
    ///
    /// Each thread starts on its own range of neighbouring tasks, whose data it often has in its cache from the
    /// layer before, and then helps the others.
    ///
    /// # Safety
    /// `job` holds raw pointers, so it is not `Sync`: its tasks must be safe to run at the same time.
    pub unsafe fn run(&self, tasks: usize, job: Job) {
        let mut scratch = self.scratch(0);
        if tasks == 1 || self.size() == 1 {
            return (0..tasks).for_each(|task| job(task, &mut scratch));
        }
        self.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        self.unfinished.0.store(tasks, Relaxed);
        for (index, worker) in self.workers.iter().enumerate() {
            let [next, end] = [index, index + 1].map(|index| (tasks * index).div_ceil(self.size()) as u64);
            worker.tasks.0.store(end << 32 | next, Release);
        }
        self.round.0.fetch_add(1, Release);
        self.work(0, &mut scratch);
        wait(|| self.unfinished.0.load(Acquire) == 0);
        assert!(!self.failed.swap(false, Relaxed), "a kernel failed");
    }

    fn scratch(&self, index: usize) -> std::sync::MutexGuard<'_, Buffer> {
        self.workers[index].scratch.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn run_worker(&self, index: usize) {
        let (mut scratch, _mode) = (self.scratch(index), FlushToZero::new());
        while self.working.load(Acquire) {
            let round = self.round.0.load(Acquire);
            self.work(index, &mut scratch);
            wait(|| self.round.0.load(Acquire) != round || !self.working.load(Acquire));
        }
    }

    fn work(&self, index: usize, scratch: &mut Buffer) {
        for offset in 0..self.size() {
            while let Some(task) = self.workers[(index + offset) % self.size()].take(offset == 0) {
                // SAFETY: the job was stored before its tasks, and `run` keeps it alive until they are finished.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                if catch_unwind(AssertUnwindSafe(|| job(task, scratch))).is_err() {
                    self.failed.store(true, Relaxed);
                }
                self.unfinished.0.fetch_sub(1, Release);
            }
        }
    }
}

impl Worker {
    /// Its owner takes tasks from the front, and others from the back.
    fn take(&self, own: bool) -> Option<usize> {
        let unpack = |tasks: u64| (tasks as u32, (tasks >> 32) as u32);
        let shrink = |tasks| {
            let (next, end) = unpack(tasks);
            (next < end).then(|| if own { tasks + 1 } else { tasks - (1 << 32) })
        };
        let (next, end) = unpack(self.tasks.0.try_update(AcqRel, Acquire, shrink).ok()?);
        Some(if own { next } else { end - 1 } as usize)
    }
}

/// Spins, and after a while lets other programs use the core.
fn wait(is_over: impl Fn() -> bool) {
    let mut spins = 0;
    while !is_over() {
        if spins < 4096 {
            spins += 1;
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
    }
}

//! Work on threads that never touch Python, while the caller waits without the GIL and hears signals.
//!
//! A forked child has none of its parent's threads, so work sent to `rayon`'s global pool would wait for ever.
//! Each [`Worker`] therefore has a pool of its own.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use foveate::data::Problem;
use foveate::{Error, Result};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::{FoveateError, exception};

/// The longest that a signal waits to be heard.
const POLL: Duration = Duration::from_millis(50);
/// As much as a program's main thread has, on which the command line does the same work.
const STACK_BYTES: usize = 8 << 20;
/// As for `--threads`.
const MAX_THREADS: usize = 1024;

type Task = Box<dyn FnOnce() + Send>;
type Outcome = Box<dyn for<'py> FnOnce(Python<'py>) -> PyResult<Py<PyAny>> + Send>;

enum Event {
    /// The name of the listener's method, and its argument.
    Text(&'static str, String),
    Progress(f64, String),
    /// One of several results. The work waits until the sender is dropped.
    Item(Outcome, Sender<()>),
    End(Outcome),
}

/// Threads that do jobs one after another, and end after the last once this is dropped.
pub struct Worker {
    tasks: Option<Sender<Task>>,
    process: u32,
}

impl Worker {
    /// `threads` is by default one for each core.
    pub fn new(threads: Option<usize>) -> PyResult<Self> {
        if threads.is_some_and(|threads| !(1..=MAX_THREADS).contains(&threads)) {
            return Err(exception(Error::invalid(format!("threads must be from 1 to {MAX_THREADS}"))));
        }
        let builder =
            rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).stack_size(STACK_BYTES);
        let pool = builder.build().map_err(|cause| FoveateError::new_err(format!("no threads: {cause}")))?;
        let (tasks, queue) = channel::<Task>();
        // Jobs enter the pool one at a time, as one that waits there could otherwise take up the next.
        std::thread::Builder::new().spawn(move || queue.into_iter().for_each(|task| pool.install(task)))?;
        Ok(Self { tasks: Some(tasks), process: std::process::id() })
    }

    /// Queues `work`.
    pub fn start<T>(&self, work: impl FnOnce(&Reporter) -> Result<T> + Send + 'static) -> Job
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let ((events, heard), is_stopped) = (channel(), Arc::<AtomicBool>::default());
        let reporter = Reporter { events, is_stopped: Arc::clone(&is_stopped) };
        let task = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&reporter)));
            reporter.send(Event::End(Box::new(|py| match outcome {
                Ok(result) => result.map_err(exception)?.into_py_any(py),
                Err(cause) if cause.is::<Stopped>() => Ok(py.None()),
                Err(cause) => Err(FoveateError::new_err(format!("a fault in Foveate: {}", message(&*cause)))),
            })));
        };
        // A task that is not taken closes its job's channel, which `wait` reports.
        let _ = self.tasks.as_ref().map(|tasks| tasks.send(Box::new(task)));
        Job { events: Mutex::new(heard), is_stopped, process: self.process }
    }

    /// Whether its threads stayed behind in a parent process, where they may have held any of its locks.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.tasks.take());
        }
    }
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("it panicked")
}

/// What a job unwinds with when it is no longer wanted.
struct Stopped;

/// A job's line to its caller.
pub struct Reporter {
    events: Sender<Event>,
    is_stopped: Arc<AtomicBool>,
}

impl Reporter {
    fn send(&self, event: Event) {
        // The caller may have left.
        let _ = self.events.send(event);
    }

    pub fn note(&self, text: impl Into<String>) {
        self.send(Event::Text("note", text.into()));
    }

    pub fn warn(&self, text: impl Into<String>) {
        self.send(Event::Text("warn", text.into()));
    }

    pub fn problems(&self, problems: &[Problem]) {
        foveate::text::format_problems(problems).into_iter().for_each(|(_, line)| self.warn(line));
    }

    pub fn epoch(&self, json: String) {
        self.send(Event::Text("epoch", json));
    }

    pub fn progress(&self, fraction: f64, detail: String) {
        self.send(Event::Progress(fraction, detail));
    }

    /// Sends the caller one of several results, and waits until it is taken, so that they do not pile up.
    pub fn hand(&self, item: impl for<'py> IntoPyObject<'py> + Send + 'static) {
        let (receipt, taken) = channel();
        if !self.is_stopped() {
            self.send(Event::Item(Box::new(|py| item.into_py_any(py)), receipt));
        }
        while !self.is_stopped() && taken.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {}
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }

    /// [`is_stopped`](Self::is_stopped) as a function that outlives this borrow.
    pub fn to_interrupt(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let is_stopped = Arc::clone(&self.is_stopped);
        move || is_stopped.load(Ordering::Relaxed)
    }

    /// Abandons the work if the caller has asked for that. Unlike a panic, this prints nothing.
    pub fn unwind_if_stopped(&self) {
        if self.is_stopped() {
            resume_unwind(Box::new(Stopped));
        }
    }
}

/// Work that is queued or under way.
#[pyclass(frozen, module = "foveate._native")]
pub struct Job {
    events: Mutex<Receiver<Event>>,
    is_stopped: Arc<AtomicBool>,
    process: u32,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.stop();
    }
}

#[pymethods]
impl Job {
    /// Tells `listener` what happens, and returns the next result. After an exception from a signal or from the
    /// listener it may be called again; once the last result is taken it gives `None`.
    #[pyo3(signature = (listener=None))]
    fn wait(&self, py: Python<'_>, listener: Option<Bound<'_, PyAny>>) -> PyResult<Py<PyAny>> {
        if self.process != std::process::id() {
            // As when a forked child ends a loop over a video, whose work stayed in the parent.
            return Ok(py.None());
        }
        loop {
            py.check_signals()?;
            let next = || self.events.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(POLL);
            match (py.detach(next), &listener) {
                (Ok(Event::Item(..)), _) if self.is_stopped.load(Ordering::Relaxed) => {}
                (Ok(Event::Item(outcome, receipt)), _) => {
                    drop(receipt);
                    return outcome(py);
                }
                (Ok(Event::End(outcome)), _) => return outcome(py),
                (Err(RecvTimeoutError::Disconnected), _) => return Ok(py.None()),
                (Ok(Event::Text(method, text)), Some(listener)) => {
                    drop(listener.call_method1(method, (text,))?)
                }
                (Ok(Event::Progress(fraction, detail)), Some(listener)) => {
                    drop(listener.call_method1("progress", (fraction, detail))?)
                }
                (Ok(_), None) | (Err(RecvTimeoutError::Timeout), _) => {}
            }
        }
    }

    /// Asks the work to end soon.
    fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }
}

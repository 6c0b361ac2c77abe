//! The memory that all uploads share. A request reserves only the bytes that have arrived.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::api_error::ApiError;
use crate::settings::Limits;

/// All uploads may take this much, or as much as the largest that is allowed.
const BUDGET_BYTES: usize = 512_000_000;
/// The bytes per permit.
const UNIT: usize = 1024;

/// An upload is stalled when it has gone this long without [`MIN_PROGRESS_BYTES`] more.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(1);
pub const MIN_PROGRESS_BYTES: usize = 64 << 10;
/// Long enough for stalled uploads to release their memory.
const RESERVE_TIMEOUT: Duration = STALL_TIMEOUT.saturating_mul(3);

pub struct MemoryBudget(Arc<Semaphore>);

impl MemoryBudget {
    pub fn new(limits: &Limits) -> Self {
        Self(Arc::new(Semaphore::new(limits.upload_bytes.max(BUDGET_BYTES).div_ceil(UNIT))))
    }

    /// An empty reservation.
    pub fn create_reservation(&self) -> Reservation {
        Reservation(Arc::clone(&self.0).try_acquire_many_owned(0).expect("the semaphore is never closed"))
    }
}

/// A request's part of the budget, which is released when it is dropped.
pub struct Reservation(OwnedSemaphorePermit);

impl Reservation {
    pub async fn grow_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        let count =
            u32::try_from(bytes.div_ceil(UNIT).saturating_sub(self.0.num_permits())).unwrap_or(u32::MAX);
        let acquired =
            timeout(RESERVE_TIMEOUT, Arc::clone(self.0.semaphore()).acquire_many_owned(count)).await;
        let Ok(Ok(permit)) = acquired else { return Err(ApiError::busy("the memory for uploads is full")) };
        self.0.merge(permit);
        Ok(())
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        drop(self.0.split(self.0.num_permits().saturating_sub(bytes.div_ceil(UNIT))));
    }

    /// Whether it holds memory while none is free. That is so whenever another request waits, since the semaphore
    /// assigns free permits to its first waiter.
    pub fn blocks_others(&self) -> bool {
        self.0.num_permits() > 0 && self.0.semaphore().available_permits() == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_budget_is_bounded_and_released() {
        let budget = MemoryBudget::new(&Limits::default());
        let (mut large, mut small) = (budget.create_reservation(), budget.create_reservation());
        large.grow_to(BUDGET_BYTES - 9 * UNIT).await.unwrap();
        assert!(!large.blocks_others());
        small.grow_to(9 * UNIT).await.unwrap();
        assert!(large.blocks_others() && small.grow_to(9 * UNIT + 1).await.is_err());
        large.shrink_to(UNIT);
        small.grow_to(BUDGET_BYTES - UNIT).await.unwrap();
        drop(large);
        small.grow_to(BUDGET_BYTES).await.unwrap();
    }
}

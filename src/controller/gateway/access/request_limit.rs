//! Limits each user's open requests, so that one cannot use up the hub's connections to a member.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) const MAX_REQUESTS_PER_USER: usize = 1024;

/// A user's semaphore exists only while a permit does.
#[derive(Default)]
pub(super) struct RequestLimiter(Mutex<HashMap<String, Weak<Semaphore>>>);

impl RequestLimiter {
    /// `None` if `username` has [`MAX_REQUESTS_PER_USER`] permits.
    pub(super) fn try_acquire_permit(&self, username: &str) -> Option<OwnedSemaphorePermit> {
        let mut semaphores = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let existing = semaphores.get(username).and_then(Weak::upgrade);
        let semaphore = existing.unwrap_or_else(|| {
            semaphores.retain(|_, semaphore| semaphore.strong_count() > 0);
            let semaphore = Arc::new(Semaphore::new(MAX_REQUESTS_PER_USER));
            semaphores.insert(username.to_owned(), Arc::downgrade(&semaphore));
            semaphore
        });
        semaphore.try_acquire_owned().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_applies_per_user_until_a_permit_is_dropped() {
        let limiter = RequestLimiter::default();
        let mut permits: Vec<_> = std::iter::from_fn(|| limiter.try_acquire_permit("a")).collect();
        assert_eq!(permits.len(), MAX_REQUESTS_PER_USER);
        assert!(limiter.try_acquire_permit("b").is_some());
        permits.pop();
        assert!(limiter.try_acquire_permit("a").is_some());
    }
}

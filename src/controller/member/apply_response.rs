//! Matches the response of an apply with its watch event, so that only the event is decoded and the
//! hub receives one status, which includes the object's health.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use memchr::memmem::Finder;
use tokio::time::Instant;

use super::object_store::ObjectIndex;
use crate::propagation::sync::{LiveObject, Work, WorkItem};

/// A response is decoded if its watch event has not arrived after this time.
const WATCH_EVENT_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_DEFERRED_RESPONSE_BYTES: usize = 16 << 10;

/// Identifies the item for which a request was sent.
pub(crate) struct RequestTarget {
    pub(crate) index: ObjectIndex,
    pub(crate) work: Arc<Work>,
    pub(crate) item_index: usize,
}

impl RequestTarget {
    pub(crate) fn get_item(&self) -> &WorkItem {
        &self.work.items[self.item_index]
    }

    /// Whether `live` is the result of the apply whose response has `resource_version`.
    pub(crate) fn is_applied_as(&self, live: &LiveObject, resource_version: u64) -> bool {
        let manifest = self.get_item().get_manifest();
        live.resource_version == resource_version
            && manifest.is_some_and(|manifest| *manifest.hash == *live.ownership.manifest_hash)
    }
}

pub(crate) struct DeferredResponse {
    pub(crate) target: RequestTarget,
    pub(crate) resource_version: u64,
    pub(crate) body: Box<[u8]>,
    deadline: Instant,
}

/// The responses that wait for their watch event, oldest first.
#[derive(Default)]
pub(crate) struct DeferredResponses(VecDeque<DeferredResponse>);

impl DeferredResponses {
    /// Whether `body` may be deferred, if at most `max_count` responses may be.
    pub(crate) fn has_capacity(&self, body: &[u8], max_count: usize) -> bool {
        self.0.len() < max_count && body.len() <= MAX_DEFERRED_RESPONSE_BYTES
    }

    /// Copies `body`, which may refer to the read buffer of a connection.
    pub(crate) fn push_response(
        &mut self,
        target: RequestTarget,
        resource_version: u64,
        body: &[u8],
        now: Instant,
    ) {
        self.0.push_back(DeferredResponse {
            target,
            resource_version,
            body: body.into(),
            deadline: now + WATCH_EVENT_TIMEOUT,
        });
    }

    /// Removes the response of the object at `index`, unless it is newer than `resource_version`.
    pub(crate) fn take_response(
        &mut self,
        index: ObjectIndex,
        resource_version: u64,
    ) -> Option<DeferredResponse> {
        let position = self.0.iter().position(|response| {
            response.target.index == index && response.resource_version <= resource_version
        })?;
        self.0.remove(position)
    }

    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        self.0.front().map(|response| response.deadline)
    }

    pub(crate) fn pop_response(&mut self) -> Option<DeferredResponse> {
        self.0.pop_front()
    }

    pub(crate) fn pop_expired_response(&mut self, now: Instant) -> Option<DeferredResponse> {
        self.0.pop_front_if(|response| response.deadline <= now)
    }
}

/// Finds the first `resourceVersion` in `body` without decoding it. That can be a label's value, so
/// it must be confirmed with [`RequestTarget::is_applied_as`].
pub(crate) fn find_resource_version(body: &[u8]) -> Option<u64> {
    static FINDER: LazyLock<Finder<'static>> =
        LazyLock::new(|| Finder::new(r#""resourceVersion":""#));
    let value = &body[FINDER.find(body)? + FINDER.needle().len()..];
    let digits = &value[..memchr::memchr(b'"', value)?];
    str::from_utf8(digits).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_resource_version_skips_escaped_text_and_rejects_non_numbers() {
        for (body, expected) in [
            (
                r#"{"a":"\"resourceVersion\":\"3\"","resourceVersion":"42"}"#,
                Some(42),
            ),
            (r#"{"resourceVersion":"abc"}"#, None),
            (r#"{"resourceVersion":"4"#, None),
            ("{}", None),
        ] {
            assert_eq!(find_resource_version(body.as_bytes()), expected, "{body}");
        }
    }
}

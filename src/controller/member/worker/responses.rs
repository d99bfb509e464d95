//! Records the result of each completed request.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::MemberWorker;
use crate::api::condition::truncate_timestamp_to_second;
use crate::api::object::escape_control_chars;
use crate::controller::member::apply_response::{RequestTarget, find_resource_version};
use crate::controller::member::concurrency::RequestPermit;
use crate::controller::member::object_store::ObjectIndex;
use crate::controller::member::watches::MemberWatchState;
use crate::controller::member::write::{SyncOutcome, SyncResponse, decode_live_object};
use crate::propagation::sync::{DriftCorrection, LiveObject, RetainHook};
use crate::runtime::client::Error;

pub(super) struct CompletedRequest {
    pub(super) target: RequestTarget,
    pub(super) permit: RequestPermit,
    pub(super) retain_hook: RetainHook,
    /// Whether the action was `SyncAction::Get`.
    pub(super) is_read: bool,
    pub(super) result: Result<SyncResponse, Error>,
}

impl MemberWorker {
    pub(super) fn handle_completed_request(&mut self, request: CompletedRequest) {
        let CompletedRequest { target, result, .. } = request;
        let now = Instant::now();
        self.limiter
            .finish_request(request.permit, result.as_ref().err(), now);
        self.retain_request_count -= usize::from(request.retain_hook == RetainHook::Present);
        match result {
            Ok(SyncResponse::Undecoded(body)) => self.handle_apply_response(target, &body, now),
            Ok(SyncResponse::Decoded(outcome)) => {
                let is_prefetch = request.is_read && target.get_item().is_apply();
                if is_prefetch {
                    self.record_prefetch(&target);
                }
                let index = target.index;
                self.finish_request(target, Ok(outcome));
                if is_prefetch && let Some(state) = self.objects.get_mut(index) {
                    state.reset_backoffs();
                }
            }
            Err(error) => self.finish_request(target, Err(error)),
        }
    }

    /// A read that precedes the initial list replaces the object cached by an earlier watch.
    fn record_prefetch(&mut self, target: &RequestTarget) {
        let key = &target.get_item().key;
        if let Some(watch) = self.watches.get_mut(key.group_kind())
            && let MemberWatchState::Starting = watch.state
            && let Some(state) = self.objects.get_mut(target.index)
        {
            watch.prefetched_keys.insert(key.clone());
            state.live = None;
        }
    }

    fn handle_apply_response(&mut self, target: RequestTarget, body: &[u8], now: Instant) {
        let Some(resource_version) = find_resource_version(body) else {
            return self.decode_response(target, body);
        };
        if let Some(live) = self.get_applied_object(&target, resource_version) {
            return self.finish_request(target, Ok(SyncOutcome::Applied { live, drift: None }));
        }
        let key = &target.get_item().key;
        let is_event_expected = self.watches.get(key.group_kind()).is_some_and(|watch| {
            matches!(watch.state, MemberWatchState::Synced(_))
                && watch.resource_version < resource_version
        });
        if is_event_expected
            && self.dependents.get_priority(key).is_none()
            && self
                .deferred_responses
                .has_capacity(body, self.context.config.member_concurrency.into())
        {
            self.deferred_responses
                .push_response(target, resource_version, body, now);
        } else {
            self.decode_response(target, body);
        }
    }

    /// Completes the deferred response of the object at `index`, once the watch has delivered
    /// `resource_version` for it.
    pub(super) fn resolve_deferred_response(&mut self, index: ObjectIndex, resource_version: u64) {
        let Some(response) = self
            .deferred_responses
            .take_response(index, resource_version)
        else {
            return;
        };
        let target = response.target;
        match self.get_applied_object(&target, response.resource_version) {
            Some(live) => {
                self.finish_request(target, Ok(SyncOutcome::Applied { live, drift: None }))
            }
            None => self.decode_response(target, &response.body),
        }
    }

    /// The cached object, if it is the result of the apply that returned `resource_version`.
    fn get_applied_object(
        &mut self,
        target: &RequestTarget,
        resource_version: u64,
    ) -> Option<LiveObject> {
        let live = self.objects.get_mut(target.index)?.live.as_ref()?;
        target
            .is_applied_as(live, resource_version)
            .then(|| live.clone())
    }

    /// Completes the apply of `target` with the metadata in its response `body`.
    pub(super) fn decode_response(&mut self, target: RequestTarget, body: &[u8]) {
        let item = target.get_item();
        let result = decode_live_object(body, &item.api_version, item.key.kind(), None)
            .map(|live| SyncOutcome::Applied { live, drift: None });
        self.finish_request(target, result);
    }

    fn finish_request(&mut self, target: RequestTarget, result: Result<SyncOutcome, Error>) {
        self.request_metrics.record_result(&result);
        let Some(state) = self.objects.get_mut(target.index) else {
            return;
        };
        let work = &target.work;
        let item = target.get_item();
        state.is_in_flight = false;
        for desired in state.desired_objects.iter_mut() {
            // The result is obsolete if the item changed while the request was in flight.
            if *desired.get_template_key() == work.template
                && (Arc::ptr_eq(&desired.work, work) || desired.get_item() == item)
            {
                desired.record_result(&result);
            }
        }
        if let Ok(SyncOutcome::Applied {
            drift: Some(drift), ..
        }) = &result
        {
            tracing::info!(
                object = %escape_control_chars(&item.key.to_string()),
                drift = %escape_control_chars(drift),
                "corrected drift"
            );
            let correction = DriftCorrection {
                time: truncate_timestamp_to_second(Timestamp::now()),
                message: format!("{}: {drift}", item.key),
            };
            self.drift_corrections
                .insert(work.template.clone(), Arc::new(correction));
        }
        // The watch can be ahead of the response, and may already have delivered a deletion.
        if let Ok(
            SyncOutcome::Applied { live, .. }
            | SyncOutcome::InSync(live)
            | SyncOutcome::Found(live),
        ) = result
            && let Some(watch) = self.watches.get(item.key.group_kind())
            && watch.resource_version < live.resource_version
        {
            let live = self.context.interners.intern_live_object(live);
            self.cache_live_object(target.index, live);
        }
        self.unreported_templates.insert(work.template.clone());
        self.enqueue_dependents(&item.key);
        self.objects.mark_dirty(target.index);
    }
}

//! One pass of the controllers, which the event loop runs after each batch of events.

use std::time::Duration;

use super::{HubEffect, HubEvent, HubState, HubTime};

/// How long one pass reconciles templates, and how long it computes statuses, before other tasks
/// run.
const TIME_SLICE_TIMEOUT: Duration = Duration::from_millis(2);

/// The clock and the I/O that [`HubState`] does not contain.
pub(crate) trait HubEnvironment {
    fn read_clock(&self) -> HubTime;
    /// The cumulative number of requests that all members have completed.
    fn read_member_request_count(&self) -> usize;
    fn get_core_count(&self) -> usize;
    /// The CPU time after which a computation in the event loop is interrupted.
    fn get_inline_cpu_quota(&self) -> Duration;
    fn record_reconcile_duration(&self, duration: Duration);
    fn execute_effects(&mut self, effects: Vec<HubEffect>);

    /// Passes `event` to `state`, and executes its effects. Returns the time that the event was
    /// given.
    fn process_event(&mut self, state: &mut HubState, event: HubEvent) -> HubTime {
        let now = self.read_clock();
        self.execute_effects(state.handle_event(event, now));
        now
    }
}

/// Dispatches only early edits unless `state` is active.
pub(crate) fn run_pass(state: &mut HubState, environment: &mut impl HubEnvironment) {
    let cpu_quota = environment.get_inline_cpu_quota();
    if state.can_dispatch_early_edits() {
        environment.process_event(state, HubEvent::EarlyEditsDue { cpu_quota });
    }
    if !state.is_active() {
        return;
    }
    let started_at = environment
        .process_event(state, HubEvent::PassStarted)
        .instant;
    if state.is_drain_scan_due(started_at) {
        let scan_started_at = environment
            .process_event(state, HubEvent::DrainScanDue)
            .instant;
        let duration = environment.read_clock().instant - scan_started_at;
        environment.process_event(state, HubEvent::DrainScanFinished { duration });
    }
    let mut now = environment.read_clock();
    let slice_end = now.instant + TIME_SLICE_TIMEOUT;
    while state.can_reconcile_template() && now.instant < slice_end {
        environment.execute_effects(state.handle_event(HubEvent::ReconcileDue { cpu_quota }, now));
        let finished_at = environment.read_clock();
        let duration = finished_at.instant - now.instant;
        environment.record_reconcile_duration(duration);
        state.cache.templates.charge_last_reconcile(duration);
        now = finished_at;
    }
    let member_request_count = environment.read_member_request_count();
    environment.execute_effects(state.handle_event(
        HubEvent::ReconcilesFinished {
            member_request_count,
        },
        now,
    ));
    let slice_end = now.instant + TIME_SLICE_TIMEOUT;
    while state.can_write_status() && now.instant < slice_end {
        environment
            .execute_effects(state.handle_event(HubEvent::StatusWriteDue { cpu_quota }, now));
        let finished_at = environment.read_clock();
        state.charge_last_status(finished_at.instant - now.instant);
        now = finished_at;
    }
    let core_count = environment.get_core_count();
    environment.execute_effects(state.handle_event(HubEvent::JobsDue { core_count }, now));
}

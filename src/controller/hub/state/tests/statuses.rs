use super::*;
use crate::propagation::status::WarningEvent;

#[test]
fn status_write_is_debounced_and_rate_limited_per_template() {
    let mut hub = HubFixture::new_leader();
    let work = hub.propagate_config_map("settings");
    hub.report_work_applied(&work);
    hub.advance_millis(99);
    assert!(hub.take_status_writes().is_empty());
    hub.advance_millis(1);
    let write = expect_one(hub.take_status_writes());
    assert_eq!(
        write.binding.as_ref().unwrap().status.clusters[0].state,
        SyncState::Applied
    );
    hub.complete_status_write(write);

    hub.apply_object(build_config_map("settings", "v2"));
    let work = expect_one(hub.take_works());
    hub.report_work_applied(&work);
    hub.advance_millis(999);
    assert!(hub.take_status_writes().is_empty());
    hub.advance_millis(1);
    assert_eq!(hub.take_status_writes().len(), 1);
}

#[test]
fn status_write_reports_pending_after_work_status_timeout() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("settings");
    hub.advance_millis(2000);
    assert!(hub.take_status_writes().is_empty());
    hub.advance_millis(100);
    assert_eq!(
        expect_one(hub.take_status_writes())
            .binding
            .unwrap()
            .status
            .clusters[0]
            .state,
        SyncState::Pending
    );
}

#[test]
fn status_writes_are_suspended_then_serialized_while_members_are_busy() {
    let mut hub = HubFixture::new_leader();
    for name in ["first", "second"] {
        let work = hub.propagate_config_map(name);
        hub.report_work_applied(&work);
    }
    let run_busy_intervals = |hub: &mut HubFixture, interval_count| {
        for _ in 0..interval_count {
            hub.environment.member_request_count += 100;
            hub.advance_millis(100);
        }
    };
    run_busy_intervals(&mut hub, 100);
    assert!(hub.take_status_writes().is_empty());
    run_busy_intervals(&mut hub, 5);
    // The one permitted write is that of the policy, which stays in flight.
    assert_eq!(
        take_effects!(hub, HubEffect::WritePolicyStatus(_) => ()).len(),
        1
    );
    hub.advance_millis(400);
    assert!(hub.take_status_writes().is_empty());
    hub.advance_millis(100);
    assert_eq!(hub.take_status_writes().len(), 2);
}

#[test]
fn status_write_backoff_doubles_up_to_maximum() {
    let mut hub = HubFixture::new_leader();
    let work = hub.propagate_config_map("settings");
    hub.report_work_applied(&work);
    hub.advance_millis(100);
    for expected_millis in [
        100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000,
    ] {
        let write = expect_one(hub.take_status_writes());
        hub.send_status_response(write.key, Err(build_error(StatusCode::FORBIDDEN)));
        hub.advance_millis(expected_millis * 3 / 4 - 1);
        assert!(
            hub.take_status_writes().is_empty(),
            "backoff of {expected_millis} ms"
        );
        hub.advance_millis(expected_millis / 4 + 1);
    }
}

#[test]
fn edit_during_status_write_is_dispatched_on_completion() {
    let mut hub = HubFixture::new_leader();
    let work = hub.propagate_config_map("settings");
    hub.report_work_applied(&work);
    hub.advance_millis(100);
    let write = expect_one(hub.take_status_writes());
    hub.apply_object(build_config_map("settings", "v2"));
    assert!(hub.take_works().is_empty());
    hub.complete_status_write(write);
    assert_eq!(hub.take_works().len(), 1);
}

#[test]
fn policy_status_write_is_retried_after_backoff() {
    let mut hub = HubFixture::new_leader();
    hub.advance_millis(300);
    let policy = expect_one(take_effects!(hub, HubEffect::WritePolicyStatus(write) => write.key));
    hub.send_event(HubEvent::PolicyStatusWritten {
        policy,
        result: Err(build_error(StatusCode::FORBIDDEN)),
    });
    hub.advance_millis(29_999);
    assert!(take_effects!(hub, HubEffect::WritePolicyStatus(_) => ()).is_empty());
    hub.advance_millis(301);
    assert_eq!(
        take_effects!(hub, HubEffect::WritePolicyStatus(_) => ()).len(),
        1
    );
}

#[test]
fn warnings_are_limited_per_minute() {
    let template = ResourceTemplate::new(build_config_map("settings", "v1"));
    let mut effects = EffectQueue::default();
    let start = Instant::now();
    for (elapsed_seconds, expected_count) in [(0, 200), (59, 0), (60, 200)] {
        for _ in 0..250 {
            let warning = WarningEvent {
                reason: "Failed".into(),
                message: String::new(),
            };
            effects.push_warning(
                Some(&template),
                warning,
                start + Duration::from_secs(elapsed_seconds),
            );
        }
        assert_eq!(effects.take_effects().len(), expected_count);
    }
}

use super::*;
use crate::api::binding::compute_binding_names;
use crate::propagation::sync::{CheckpointLog, DesiredState};

/// Advances the clock until the next binding write, and returns it with the elapsed time.
fn wait_for_binding_write(hub: &mut HubFixture) -> (BindingWrite, Duration) {
    for elapsed_millis in 0..=10_000 {
        if let Some(write) = hub.take_binding_writes().pop() {
            return (write, Duration::from_millis(elapsed_millis));
        }
        hub.advance_millis(1);
    }
    panic!("no binding write within the maximum backoff");
}

fn get_applied_value(work: &Work) -> Value {
    let DesiredState::Apply { manifest, .. } = &work.items[0].desired_state else {
        panic!("expected an apply")
    };
    manifest.rendered.parse_object()["data"]["key"].take()
}

#[test]
fn reconcile_dispatches_work_only_after_binding_is_stored() {
    let mut hub = HubFixture::new_leader();
    let write = hub.start_propagation("settings");
    assert!(hub.take_works().is_empty());
    assert_eq!(
        take_effects!(hub, HubEffect::SetIdle(is_idle) => is_idle),
        [false]
    );
    hub.complete_binding_write(write);
    let work = expect_one(hub.take_works());
    assert_eq!(get_applied_value(&work), "v1");
    assert_eq!(
        take_effects!(hub, HubEffect::SetIdle(is_idle) => is_idle),
        [true]
    );
}

#[test]
fn content_edit_is_dispatched_without_hub_request() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("settings");
    hub.environment.effects.clear();
    hub.apply_object(build_config_map("settings", "v2"));
    let work = expect_one(hub.take_works());
    assert_eq!(get_applied_value(&work), "v2");
    assert!(work.is_high_priority);
    assert!(hub.environment.effects.is_empty());
}

#[test]
fn edit_during_binding_write_replaces_outdated_plan() {
    let mut hub = HubFixture::new_leader();
    let write = hub.start_propagation("settings");
    hub.apply_object(build_config_map("settings", "v2"));
    assert!(hub.take_binding_writes().is_empty());
    hub.complete_binding_write(write);
    let work = expect_one(hub.take_works());
    assert_eq!(get_applied_value(&work), "v2");
}

#[test]
fn binding_writes_are_limited_to_double_concurrency_for_high_priority() {
    let mut hub = HubFixture::new_standby();
    for index in 0..40 {
        hub.apply_object(build_config_map(&format!("settings-{index}"), "v1"));
    }
    hub.send_event(HubEvent::LeadershipAcquired);
    hub.complete_metadata_list();
    let mut writes = hub.take_binding_writes();
    assert_eq!(writes.len(), 32);
    hub.complete_binding_write(writes.remove(0));
    assert_eq!(hub.take_binding_writes().len(), 1);
}

#[test]
fn binding_write_backoff_doubles_up_to_maximum() {
    let mut hub = HubFixture::new_leader();
    let mut write = hub.start_propagation("settings");
    for expected_millis in [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000] {
        hub.fail_binding_write(write, StatusCode::INTERNAL_SERVER_ERROR);
        // An edit does not shorten the backoff.
        hub.apply_object(build_config_map("settings", &expected_millis.to_string()));
        let elapsed;
        (write, elapsed) = wait_for_binding_write(&mut hub);
        let expected = Duration::from_millis(expected_millis);
        assert!(
            (expected * 3 / 4..=expected).contains(&elapsed),
            "{elapsed:?} for a backoff of {expected:?}"
        );
    }
    assert_eq!(
        take_effects!(hub, HubEffect::CountWriteFailure => ()).len(),
        9
    );
    assert_eq!(hub.take_warning_reasons(), ["BindingFailed"]);
}

#[test]
fn binding_failure_is_reported_after_initial_conflict() {
    let mut hub = HubFixture::new_leader();
    let write = hub.start_propagation("settings");
    hub.fail_binding_write(write, StatusCode::CONFLICT);
    assert!(hub.take_warning_reasons().is_empty());
    let (write, _) = wait_for_binding_write(&mut hub);
    hub.fail_binding_write(write, StatusCode::FORBIDDEN);
    assert_eq!(hub.take_warning_reasons(), ["BindingFailed"]);
}

#[test]
fn binding_failure_is_reported_after_failed_status_writes() {
    let mut hub = HubFixture::new_leader();
    let work = hub.propagate_config_map("settings");
    hub.report_work_applied(&work);
    for _ in 0..5 {
        hub.advance_millis(2000);
        let write = expect_one(hub.take_status_writes());
        hub.send_status_response(
            write.key,
            Err(build_error(StatusCode::INTERNAL_SERVER_ERROR)),
        );
    }
    hub.apply_object(build_cluster("us"));
    hub.complete_metadata_list();
    let write = expect_one(hub.take_binding_writes());
    hub.fail_binding_write(write, StatusCode::UNPROCESSABLE_ENTITY);
    assert_eq!(hub.take_warning_reasons(), ["BindingFailed"]);
    assert!(wait_for_binding_write(&mut hub).1 <= Duration::from_millis(100));
}

#[test]
fn binding_uses_unique_name_after_repeated_create_conflicts() {
    let mut hub = HubFixture::new_leader();
    let mut write = hub.start_propagation("settings");
    let [default_name, unique_name] = compute_binding_names(&write.template);
    for _ in 0..6 {
        assert_eq!(write.name, default_name);
        hub.fail_binding_write(write, StatusCode::CONFLICT);
        write = wait_for_binding_write(&mut hub).0;
    }
    assert_eq!(write.name, unique_name);
}

#[test]
fn template_deletion_removes_member_object_then_binding_then_state() {
    let mut hub = HubFixture::new_leader();
    let key = hub.propagate_config_map("settings").template.clone();
    hub.delete_object(build_config_map("settings", "v1"));
    hub.complete_metadata_list();
    while let Some(write) = hub.take_binding_writes().pop() {
        hub.complete_binding_write(write);
    }
    let work = hub.take_works().pop().unwrap();
    assert!(matches!(work.items[0].desired_state, DesiredState::Delete));
    assert!(take_effects!(hub, HubEffect::DeleteBinding(_) => ()).is_empty());

    hub.report_work_status(&work, &ObjectSyncStatus::new_absent());
    expect_one(take_effects!(hub, HubEffect::DeleteBinding(_) => ()));
    hub.send_event(HubEvent::BindingDeleted {
        template: key.clone(),
        result: Ok(()),
    });
    expect_one(take_effects!(hub, HubEffect::SetWork { work: None, .. } => ()));
    hub.advance_millis(5000);
    assert!(take_effects!(hub, HubEffect::DeleteBinding(_) => ()).is_empty());

    let binding = hub
        .state
        .cache
        .templates
        .get_binding(&key)
        .cloned()
        .map(Box::new);
    hub.send_watch_event(
        HubWatchKey::Resource(api::RESOURCE_BINDING),
        HubWatchEvent::Bindings(WatcherEvent::Deleted(binding)),
    );
    assert!(hub.state.cache.templates.get(&key).is_none());
}

/// A leader with the propagated ConfigMaps `first` and `second`, and its first checkpoint stored.
fn start_hub_with_checkpoint() -> HubFixture {
    let mut hub = HubFixture::new_standby();
    hub.send_event(HubEvent::CheckpointsLoaded(StoredCheckpoints::default()));
    hub.send_event(HubEvent::LeadershipAcquired);
    let write = hub.start_propagation("first");
    hub.complete_binding_write(write);
    assert!(hub.take_works().is_empty());
    complete_checkpoint_write(&mut hub);
    assert_eq!(hub.take_works().len(), 1);
    hub.propagate_config_map("second");
    hub.environment.effects.clear();
    hub
}

fn complete_checkpoint_write(hub: &mut HubFixture) -> CheckpointLog {
    let log = expect_one(take_effects!(hub, HubEffect::StoreCheckpoints(write) => write.log));
    hub.send_event(HubEvent::CheckpointsStored(Some(StoredCheckpoints {
        log: log.clone(),
        resource_version: "1".into(),
    })));
    log
}

/// Adds an override policy for every ConfigMap, and stores the bindings that record it.
fn apply_override_to_all(hub: &mut HubFixture) {
    let mut policy = build_override_policy("");
    policy["spec"]["resourceSelectors"] = json!([{"apiVersion": "v1", "kind": "ConfigMap"}]);
    hub.apply_object(policy);
    for write in hub.take_binding_writes() {
        hub.complete_binding_write(write);
    }
}

#[test]
fn template_edit_needs_no_checkpoint() {
    let mut hub = start_hub_with_checkpoint();
    hub.apply_object(build_config_map("first", "v2"));
    let stamp = expect_one(hub.take_works()).write_guard.stamp;
    assert_eq!(stamp.template_version, hub.last_version);
    assert!(hub.environment.effects.is_empty());
}

#[test]
fn override_change_is_dispatched_in_order_after_one_checkpoint() {
    let mut hub = start_hub_with_checkpoint();
    apply_override_to_all(&mut hub);
    hub.apply_object(build_config_map("first", "v2"));
    assert!(hub.take_works().is_empty());
    let log = complete_checkpoint_write(&mut hub);
    let works = hub.take_works();
    assert_eq!(
        works
            .iter()
            .map(|work| get_applied_value(work))
            .collect::<Vec<_>>(),
        ["v1", "v1", "v2"]
    );
    assert!(
        works
            .iter()
            .all(|work| work.write_guard.stamp.checkpoint == log.get_latest())
    );
    assert!(take_effects!(hub, HubEffect::StoreCheckpoints(_) => ()).is_empty());
}

#[test]
fn changed_checkpoint_log_restarts_controller_without_dispatch() {
    let mut hub = start_hub_with_checkpoint();
    apply_override_to_all(&mut hub);
    hub.send_event(HubEvent::CheckpointsStored(None));
    assert!(hub.take_works().is_empty());
    let reason = expect_one(take_effects!(hub, HubEffect::Restart(reason) => reason));
    assert_eq!(reason, RestartReason::CheckpointsChanged);
}

#[test]
fn edit_that_keeps_generation_of_template_with_status_needs_checkpoint() {
    let build_template = |value: &str, generation: i64| {
        let mut template = build_config_map("first", value);
        template["metadata"]["generation"] = generation.into();
        template["status"] = json!({"phase": "Ready"});
        template
    };
    let mut hub = start_hub_with_checkpoint();
    hub.apply_object(build_template("v2", 2));
    let work = expect_one(hub.take_works());
    hub.report_work_applied(&work);
    hub.advance_millis(1200);
    for write in hub.take_status_writes() {
        hub.complete_status_write(write);
    }

    hub.apply_object(build_template("v3", 2));
    assert!(hub.take_works().is_empty());
    complete_checkpoint_write(&mut hub);
    assert!(
        expect_one(hub.take_works())
            .write_guard
            .stamp
            .is_edit_checkpointed
    );

    hub.apply_object(build_template("v4", 3));
    assert!(
        !expect_one(hub.take_works())
            .write_guard
            .stamp
            .is_edit_checkpointed
    );
}

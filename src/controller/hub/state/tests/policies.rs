use super::*;

/// Handles a watch event of `policy` without a pass, and returns the names of the templates that it
/// invalidates.
fn list_affected_templates(
    hub: &mut HubFixture,
    resource: KnownResource,
    policy: Value,
) -> Vec<String> {
    let key = HubWatchKey::Resource(resource);
    let epoch = hub.environment.watch_epochs[&key];
    let event = HubWatchEvent::Objects(WatcherEvent::Applied(hub.store_object(policy)));
    hub.environment.process_event(
        &mut hub.state,
        HubEvent::WatchMessageReceived(WatchMessage { key, epoch, event }),
    );
    let outdated = hub
        .state
        .cache
        .templates
        .iter()
        .filter(|(_, state)| state.phase().is_outdated());
    let names = outdated.map(|(key, _)| key.name().to_owned()).collect();
    run_pass(&mut hub.state, &mut hub.environment);
    names
}

fn start_hub_with_two_templates() -> HubFixture {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("first");
    hub.propagate_config_map("second");
    hub
}

#[test]
fn override_change_affects_templates_of_previous_and_current_selector() {
    let mut hub = start_hub_with_two_templates();
    let mut other_namespace = build_override_policy("first");
    other_namespace["metadata"]["namespace"] = "other".into();
    let cases = [
        (other_namespace, &[][..]),
        (build_override_policy("first"), &["first"]),
        (build_override_policy("first"), &[]),
        (build_override_policy("second"), &["first", "second"]),
    ];
    for (policy, expected_names) in cases {
        assert_eq!(
            list_affected_templates(&mut hub, api::OVERRIDE_POLICY, policy),
            expected_names
        );
        for write in hub.take_binding_writes() {
            hub.complete_binding_write(write);
        }
    }
}

#[test]
fn propagation_policy_change_affects_selected_or_bound_templates() {
    let mut hub = start_hub_with_two_templates();
    let unrelated = build_propagation_policy("services", "Service");
    assert!(list_affected_templates(&mut hub, api::PROPAGATION_POLICY, unrelated).is_empty());
    let retargeted = build_propagation_policy("configmaps", "Service");
    assert_eq!(
        list_affected_templates(&mut hub, api::PROPAGATION_POLICY, retargeted),
        ["first", "second"]
    );
}

#[test]
fn rollout_policy_change_affects_selected_templates() {
    let mut hub = start_hub_with_two_templates();
    let spec =
        json!({"resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap", "name": "second"}]});
    let policy = build_object(api::ROLLOUT_POLICY, "shop", "waves", json!({"spec": spec}));
    assert_eq!(
        list_affected_templates(&mut hub, api::ROLLOUT_POLICY, policy),
        ["second"]
    );
}

fn is_override_in_effect(hub: &HubFixture) -> bool {
    hub.state
        .cache
        .context
        .override_policies
        .get(&api::OVERRIDE_POLICY.build_key("shop", "tier"))
        .is_some()
}

#[test]
fn deleted_override_stays_in_effect_until_deletions_stop() {
    // The number of deletions at intervals of 4 s, and the time from the last of them to the end of
    // the override.
    for (deletion_count, expected_delay_millis) in [(0, 5000), (3, 5000), (29, 4000)] {
        let mut hub = HubFixture::new_leader();
        hub.apply_object(build_override_policy("settings"));
        hub.delete_object(build_override_policy("settings"));
        for _ in 0..deletion_count {
            hub.advance_millis(4000);
            hub.delete_object(build_propagation_policy("other", "Service"));
        }
        hub.advance_millis(expected_delay_millis - 1);
        assert!(is_override_in_effect(&hub));
        hub.advance_millis(1);
        assert!(!is_override_in_effect(&hub));
    }
}

#[test]
fn recreated_override_cancels_deferred_deletion() {
    let mut hub = HubFixture::new_leader();
    hub.delete_object(build_override_policy("settings"));
    hub.apply_object(build_override_policy("settings"));
    hub.advance_millis(10_000);
    assert!(is_override_in_effect(&hub));
}

/// A new leader whose binding of `settings` names an override policy that no longer exists.
fn restart_hub_after_override_deletion() -> HubFixture {
    let mut hub = HubFixture::new_leader();
    hub.apply_object(build_override_policy("settings"));
    hub.propagate_config_map("settings");
    hub.propagate_config_map("unrelated");
    hub.stored_versions
        .remove(&api::OVERRIDE_POLICY.build_key("shop", "tier"));
    let objects = [
        build_cluster("eu"),
        build_propagation_policy("configmaps", "ConfigMap"),
        build_config_map("settings", "v2"),
        build_config_map("unrelated", "v2"),
    ];
    let stored = objects.map(|object| hub.store_object(object));
    hub.restart_state(&stored, hub.list_bindings(), 1000);
    hub.complete_metadata_list();
    assert!(hub.take_binding_writes().is_empty());
    assert_eq!(expect_one(hub.take_works()).template.name(), "unrelated");
    hub
}

#[test]
fn override_deleted_before_restart_suspends_templates_until_deletions_stop() {
    let mut hub = restart_hub_after_override_deletion();
    hub.advance_millis(4000);
    hub.delete_object(build_propagation_policy("other", "Service"));
    hub.advance_millis(4999);
    assert!(hub.take_binding_writes().is_empty() && hub.take_works().is_empty());
    hub.advance_millis(1);
    let write = expect_one(hub.take_binding_writes());
    assert!(write.plan.binding.unwrap().override_policies.is_empty());
}

#[test]
fn override_recreated_after_restart_releases_templates() {
    let mut hub = restart_hub_after_override_deletion();
    hub.apply_object(build_override_policy("settings"));
    assert_eq!(expect_one(hub.take_works()).template.name(), "settings");
}

#[test]
fn policy_status_size_is_independent_of_finding_count() {
    let mut hub = HubFixture::new_leader();
    let mut policy = build_override_policy("settings");
    let build_selector =
        |index| json!({"apiVersion": "v1", "kind": "ConfigMap", "name": format!("{index:02000}")});
    policy["spec"]["resourceSelectors"] = (0..500).map(build_selector).collect();
    hub.apply_object(policy);
    hub.advance_millis(1000);
    let writes = take_effects!(hub, HubEffect::WritePolicyStatus(write) => write);
    let status = &writes
        .iter()
        .find(|write| write.key.name() == "tier")
        .unwrap()
        .status;
    assert!(!status.findings.is_empty());
    assert!(serde_json::to_string(status).unwrap().len() < 50_000);
}

use super::*;
use crate::api::condition::{self, FULLY_APPLIED};
use crate::api::decode::parse_object_leniently;

impl HubFixture {
    /// Replaces the state with a new leader, whose lists at `revision` return the stored `objects`
    /// one per page, and `bindings`.
    pub(super) fn restart_state(
        &mut self,
        objects: &[Value],
        bindings: Vec<ResourceBinding>,
        revision: u64,
    ) {
        let identity = HubIdentity {
            id: "hub".into(),
            hash_key: "key".into(),
            cluster_uid: "hub-uid".into(),
        };
        let (state, effects) = HubState::new(&identity, 50, FAILURE_THRESHOLD_TIMEOUT);
        self.state = state;
        self.environment.effects.clear();
        self.environment.watch_epochs.clear();
        self.environment.execute_effects(effects);
        let mut listed_keys = Vec::new();
        // A list of policies or bindings starts further watches.
        while let Some(key) = (self.environment.watch_epochs.keys())
            .find(|key| !listed_keys.contains(*key))
            .cloned()
        {
            listed_keys.push(key.clone());
            if key == HubWatchKey::Resource(api::RESOURCE_BINDING) {
                let boxed = bindings
                    .iter()
                    .map(|binding| Some(Box::new(binding.clone())));
                let event = HubWatchEvent::Bindings(WatcherEvent::Listed(boxed.collect()));
                self.send_watch_event(key, event);
                continue;
            }
            for object in objects.iter().cloned() {
                let page = match &key {
                    HubWatchKey::Resource(resource) if resource.kind == object.kind() => {
                        HubWatchEvent::ObjectPage(vec![object], revision)
                    }
                    HubWatchKey::Templates(kind) if kind.kind == object.kind() => {
                        HubWatchEvent::TemplatePage(vec![ResourceTemplate::new(object)], revision)
                    }
                    _ => continue,
                };
                self.send_watch_event(key.clone(), page);
            }
            self.send_empty_list(key);
        }
        self.send_event(HubEvent::LeadershipAcquired);
    }

    pub(super) fn list_bindings(&self) -> Vec<ResourceBinding> {
        self.state
            .cache
            .templates
            .iter_bindings()
            .cloned()
            .collect()
    }

    /// Propagates the ConfigMap `name`, and stores a status with `FullyApplied`.
    fn converge_config_map(&mut self, name: &str) {
        let work = self.propagate_config_map(name);
        self.report_work_applied(&work);
        self.advance_millis(1000);
        let write = expect_one(self.take_status_writes());
        self.complete_status_write(write);
    }

    /// The names of the templates whose `FullyApplied` condition is set to Unknown.
    fn take_withdrawn_names(&mut self) -> Vec<String> {
        let writes = take_effects!(self, HubEffect::MarkBindingsStale(writes) => writes);
        let get_name = |stale: StaleStatusWrite| {
            let applied = condition::find_condition(&stale.write.status.conditions, FULLY_APPLIED);
            assert_eq!(applied.unwrap().status, "Unknown");
            stale.template.name().to_owned()
        };
        writes.into_iter().flatten().map(get_name).collect()
    }
}

/// Returns `object` as it is decoded if the value at `pointer` is a number out of range.
fn corrupt_field(mut object: Value, pointer: &str) -> Value {
    *object.pointer_mut(pointer).unwrap() = "PLACEHOLDER".into();
    parse_object_leniently(&object.to_string().replace("\"PLACEHOLDER\"", "1e999")).unwrap()
}

fn fail_template_watch(hub: &mut HubFixture, code: StatusCode) {
    let event = HubWatchEvent::Templates(WatcherEvent::Failed(build_error(code)));
    hub.send_watch_event(build_template_watch_key(api::CONFIG_MAP), event);
}

#[test]
fn failed_policy_watch_suspends_reconciles_until_relist() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("settings");
    let key = HubWatchKey::Resource(api::OVERRIDE_POLICY);
    hub.send_watch_event(
        key.clone(),
        HubWatchEvent::Objects(WatcherEvent::Failed(build_error(StatusCode::GONE))),
    );
    hub.apply_object(build_config_map("settings", "v2"));
    assert!(!hub.state.is_synced() && hub.take_works().is_empty());
    hub.send_empty_list(key);
    assert_eq!(hub.take_works().len(), 1);
}

#[test]
fn message_from_replaced_watch_is_ignored() {
    let mut hub = HubFixture::new_leader();
    let template = hub.propagate_config_map("settings").template.clone();
    let key = build_template_watch_key(api::CONFIG_MAP);
    let epoch = hub.environment.watch_epochs[&key];
    fail_template_watch(&mut hub, StatusCode::NOT_FOUND);
    assert_ne!(hub.environment.watch_epochs[&key], epoch);
    let event = HubWatchEvent::Templates(WatcherEvent::Listed(Vec::new()));
    hub.send_event(HubEvent::WatchMessageReceived(WatchMessage {
        key,
        epoch,
        event,
    }));
    assert!(hub.state.cache.get_template(&template).is_some());
}

#[test]
fn state_requests_restart_when_crd_or_cluster_uid_changes() {
    let mut hub = HubFixture::new_leader();
    let event = HubWatchEvent::Bindings(WatcherEvent::Failed(build_error(StatusCode::NOT_FOUND)));
    hub.send_watch_event(HubWatchKey::Resource(api::RESOURCE_BINDING), event);
    hub.apply_object(build_object(api::NAMESPACE, "", "kube-system", json!({})));
    let expected = [
        RestartReason::CrdDeleted(api::RESOURCE_BINDING),
        RestartReason::ClusterUidChanged,
    ];
    assert_eq!(
        take_effects!(hub, HubEffect::Restart(reason) => reason),
        expected
    );
}

#[test]
fn watch_cleanup_stops_only_unreferenced_kinds() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("settings");
    hub.apply_object(build_propagation_policy("services", "Service"));
    hub.delete_object(build_propagation_policy("services", "Service"));
    hub.delete_object(build_propagation_policy("configmaps", "ConfigMap"));
    let is_watched = |hub: &HubFixture, kind| {
        hub.environment
            .watch_epochs
            .contains_key(&HubWatchKey::from_template_kind("v1", kind))
    };
    assert!(is_watched(&hub, "Service"));
    hub.send_event(HubEvent::WatchCleanupDue);
    assert_eq!(
        ["Service", "ConfigMap", "Namespace"].map(|kind| is_watched(&hub, kind)),
        [false, true, true]
    );
}

#[test]
fn hub_is_not_idle_while_watch_of_bound_kind_is_failed() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("settings");
    hub.environment.effects.clear();
    fail_template_watch(&mut hub, StatusCode::FORBIDDEN);
    assert_eq!(
        take_effects!(hub, HubEffect::SetIdle(is_idle) => is_idle),
        [false]
    );
}

#[test]
fn undecodable_override_suspends_only_selected_templates() {
    let mut hub = HubFixture::new_leader();
    hub.propagate_config_map("first");
    hub.propagate_config_map("second");
    hub.environment.effects.clear();
    hub.apply_object(corrupt_field(
        build_override_policy("first"),
        "/spec/overrideRules/0",
    ));
    for write in hub.take_binding_writes() {
        hub.complete_binding_write(write);
    }
    let warning = expect_one(take_effects!(hub, HubEffect::RecordWarning(warning) => warning));
    assert_eq!(warning.template.to_string(), "OverridePolicy shop/tier");
    hub.take_works();
    for (name, is_applied) in [("first", false), ("second", true)] {
        hub.apply_object(build_config_map(name, "v2"));
        let key = api::CONFIG_MAP.build_key("shop", name);
        let propagation = hub.state.cache.templates.get(&key).unwrap().propagation();
        let member_work = propagation.unwrap().get_by_cluster("eu").unwrap();
        assert_eq!(member_work.has_apply_items(), is_applied, "{name}");
    }
    hub.advance_millis(1000);
    let writes = take_effects!(hub, HubEffect::WritePolicyStatus(write) => write);
    let status = &writes
        .iter()
        .find(|write| write.key.name() == "tier")
        .unwrap()
        .status;
    assert!(
        status.conditions[0]
            .message
            .starts_with("spec.overrideRules[0]: cannot be decoded")
    );
}

#[test]
fn undecodable_objects_are_not_read_as_deleted_after_restart() {
    let mut cluster = build_cluster("eu");
    cluster["status"]["kubernetesVersion"] = "v1.34.0".into();
    let policy = build_propagation_policy("configmaps", "ConfigMap");
    let objects = [cluster, policy, build_config_map("settings", "v1")];
    for (index, pointer) in ["/spec/syncMode", "/spec/placement", "/data/key"]
        .iter()
        .enumerate()
    {
        let mut hub = HubFixture::new_leader();
        hub.propagate_config_map("settings");
        let mut stored = objects.clone().map(|object| hub.store_object(object));
        stored[index] = corrupt_field(stored[index].clone(), pointer);
        hub.restart_state(&stored, hub.list_bindings(), 1000);
        hub.complete_metadata_list();
        for write in hub.take_binding_writes() {
            hub.complete_binding_write(write);
        }
        let spec = expect_one(hub.list_bindings()).spec;
        assert_eq!(spec.list_target_clusters(), ["eu"], "{pointer}");
        assert!(spec.pending_removals.is_empty(), "{pointer}");
    }
}

#[test]
fn paged_list_removes_only_templates_missing_from_all_pages() {
    let mut hub = HubFixture::new_leader();
    let names = ["first", "second", "third"];
    for name in names {
        hub.propagate_config_map(name);
    }
    let key = build_template_watch_key(api::CONFIG_MAP);
    // The first list is abandoned.
    for page_names in [&names[2..], &names[..2]] {
        fail_template_watch(&mut hub, StatusCode::GONE);
        for name in page_names {
            let template = ResourceTemplate::new(hub.store_object(build_config_map(name, "v2")));
            hub.send_watch_event(
                key.clone(),
                HubWatchEvent::TemplatePage(vec![template], 100),
            );
        }
    }
    assert!(hub.take_works().is_empty());
    hub.send_empty_list(key);
    assert_eq!(hub.take_works().len(), 2);
    let is_cached = |name| {
        let key = api::CONFIG_MAP.build_key("shop", name);
        hub.state.cache.get_template(&key).is_some()
    };
    assert_eq!(names.map(is_cached), [true, true, false]);
}

#[test]
fn failed_policy_watch_withdraws_status_of_edited_template() {
    let mut hub = HubFixture::new_leader();
    hub.converge_config_map("edited");
    hub.converge_config_map("unchanged");
    let fail_policy_watch = |hub: &mut HubFixture| {
        let event = WatcherEvent::Failed(build_error(StatusCode::FORBIDDEN));
        let key = HubWatchKey::Resource(api::OVERRIDE_POLICY);
        hub.send_watch_event(key, HubWatchEvent::Objects(event));
    };
    fail_policy_watch(&mut hub);
    hub.apply_object(build_config_map("edited", "v2"));
    assert!(hub.take_withdrawn_names().is_empty());
    hub.advance_millis(3000);
    fail_policy_watch(&mut hub);
    assert_eq!(hub.take_withdrawn_names(), ["edited"]);
}

#[test]
fn failed_template_watch_withdraws_statuses_until_relist() {
    let mut hub = HubFixture::new_leader();
    hub.converge_config_map("settings");
    let template_key = api::CONFIG_MAP.build_key("shop", "settings");
    let template = hub.state.cache.get_template(&template_key).unwrap().clone();
    fail_template_watch(&mut hub, StatusCode::FORBIDDEN);
    hub.advance_millis(3000);
    fail_template_watch(&mut hub, StatusCode::FORBIDDEN);
    assert_eq!(hub.take_withdrawn_names(), ["settings"]);

    let mut binding = Box::new(expect_one(hub.list_bindings()));
    binding.metadata.resource_version = hub.allocate_version().to_string();
    binding.status.conditions.clear();
    let event = HubWatchEvent::Bindings(WatcherEvent::Applied(Some(binding)));
    hub.send_watch_event(HubWatchKey::Resource(api::RESOURCE_BINDING), event);
    hub.advance_millis(3000);
    assert!(hub.take_status_writes().is_empty());

    let event = HubWatchEvent::Templates(WatcherEvent::Listed(vec![template]));
    hub.send_watch_event(build_template_watch_key(api::CONFIG_MAP), event);
    hub.advance_millis(3000);
    let status = expect_one(hub.take_status_writes()).binding.unwrap().status;
    assert!(
        condition::find_condition(&status.conditions, FULLY_APPLIED)
            .unwrap()
            .is_true()
    );
}

//! Edits that are dispatched before the bindings are listed.

use super::*;
use crate::controller::hub::state::startup::MIN_MEMBER_COUNT;

impl HubFixture {
    fn add_large_fleet(&mut self) {
        for index in 1..MIN_MEMBER_COUNT {
            self.apply_object(build_cluster(&format!("member{index}")));
        }
    }

    /// With this many Clusters, the barrier waits for its marker on the first.
    fn pass_barrier(&mut self) {
        self.complete_metadata_list();
        self.apply_object(build_cluster("eu"));
    }
}

/// The binding that a previous hub stored for version `v1` of the ConfigMap, beside `objects`.
fn build_stored_binding(objects: &[Value]) -> ResourceBinding {
    let mut hub = HubFixture::new_standby();
    hub.add_large_fleet();
    for object in objects {
        hub.apply_object(object.clone());
    }
    hub.send_event(HubEvent::LeadershipAcquired);
    hub.apply_object(build_config_map("settings", "v1"));
    hub.pass_barrier();
    let write = expect_one(hub.take_binding_writes());
    let key = write.template.clone();
    let revision = write.plan.compute_revision();
    hub.complete_binding_write(write);
    let mut binding = hub.state.cache.templates.get_binding(&key).unwrap().clone();
    binding.status.revision = revision;
    binding
}

/// A new leader that has `objects`, has read `binding`, and has passed the barrier.
fn start_hub(binding: &ResourceBinding, objects: Vec<Value>) -> HubFixture {
    let mut hub = HubFixture::new_without_bindings();
    hub.add_large_fleet();
    for object in objects {
        hub.apply_object(object);
    }
    hub.send_event(HubEvent::LeadershipAcquired);
    let keys = expect_one(take_effects!(hub, HubEffect::ReadBindings(keys) => keys));
    assert_eq!(keys, [binding.get_template_key()]);
    hub.send_event(HubEvent::BindingsRead(vec![binding.clone()]));
    assert!(hub.take_works().is_empty());
    hub.pass_barrier();
    hub
}

#[test]
fn edit_is_dispatched_once_before_bindings_are_listed() {
    let binding = build_stored_binding(&[]);
    let mut hub = start_hub(&binding, vec![build_config_map("settings", "v2")]);
    assert_eq!(hub.take_works().len(), MIN_MEMBER_COUNT as usize);
    assert!(take_effects!(hub, HubEffect::SetIdle(is_idle) => is_idle).is_empty());

    hub.send_watch_event(
        HubWatchKey::Resource(api::RESOURCE_BINDING),
        HubWatchEvent::Bindings(WatcherEvent::Listed(vec![Some(binding.into())])),
    );
    assert!(hub.take_works().is_empty());
    assert!(hub.take_binding_writes().is_empty());
    assert_eq!(
        take_effects!(hub, HubEffect::SetIdle(is_idle) => is_idle),
        [true]
    );
}

#[test]
fn template_waits_for_list_unless_only_its_manifest_changed() {
    let edit = build_config_map("settings", "v2");
    let spec = json!({
        "resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap"}],
        "waves": [{"name": "canary", "clusters": {"clusterNames": ["eu"]}}],
    });
    let rollout_policy = build_object(api::ROLLOUT_POLICY, "shop", "waves", json!({"spec": spec}));
    for (case, previous_objects, objects) in [
        ("no edit", vec![], vec![build_config_map("settings", "v1")]),
        (
            "new member",
            vec![],
            vec![build_cluster("us"), edit.clone()],
        ),
        (
            "deleted override",
            vec![build_override_policy("settings")],
            vec![edit.clone()],
        ),
        ("rollout policy", vec![], vec![rollout_policy, edit]),
    ] {
        let mut hub = start_hub(&build_stored_binding(&previous_objects), objects);
        assert!(hub.take_works().is_empty(), "{case}");
        assert!(hub.take_binding_writes().is_empty(), "{case}");
    }
}

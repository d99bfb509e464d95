use super::*;
use crate::api::binding::RemovalAction;

fn complete_binding_writes(hub: &mut HubFixture) {
    let mut writes = hub.take_binding_writes();
    while let Some(write) = writes.pop() {
        hub.complete_binding_write(write);
        writes.extend(hub.take_binding_writes());
    }
}

#[test]
fn removals_are_evaluated_against_limit_only_after_all_bindings_are_written() {
    for (template_count, expected_action, expected_warning_count) in [
        (50, RemovalAction::Delete, 0),
        (51, RemovalAction::AwaitingApproval, 10),
    ] {
        let mut hub = HubFixture::new_leader();
        hub.apply_object(build_cluster("us"));
        for index in 0..template_count {
            let write = hub.start_propagation(&format!("settings-{index}"));
            hub.complete_binding_write(write);
        }
        let mut policy = build_propagation_policy("configmaps", "ConfigMap");
        policy["metadata"]["generation"] = 2.into();
        policy["spec"]["placement"] = json!({"clusterAffinity": {"clusterNames": ["eu"]}});
        hub.apply_object(policy);
        hub.complete_metadata_list();

        // One write is delayed beyond the debounce interval of the removal guard.
        let mut first_writes = hub.take_binding_writes();
        let delayed_write = first_writes.remove(0);
        for write in first_writes {
            hub.complete_binding_write(write);
        }
        complete_binding_writes(&mut hub);
        hub.advance_millis(1000);
        hub.complete_binding_write(delayed_write);
        hub.advance_millis(1000);
        complete_binding_writes(&mut hub);

        let bindings = hub.state.cache.templates.iter_bindings();
        let actions: Vec<_> = bindings
            .map(|binding| binding.spec.pending_removals[0].decision.action)
            .collect();
        assert_eq!(actions, vec![expected_action; template_count]);
        assert_eq!(
            hub.take_warning_reasons(),
            vec!["RemovalsHeld"; expected_warning_count]
        );
    }
}

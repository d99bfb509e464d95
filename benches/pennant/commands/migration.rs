//! Times `migrate` with two real members and a mock Karmada that has each chart's Deployment.

use pennant::api::object::ObjectExt;
use serde_json::json;

use super::karmada::MockKarmada;
use super::{CommandTimer, bundle};
use crate::harness::{TestHub, get_eu_member, get_us_member};

pub fn measure_commands(timer: &mut CommandTimer, chart_count: usize) {
    let karmada = MockKarmada::start_server();
    let hub = TestHub::start_without_members();
    let namespace = karmada.create_namespace("moved");
    karmada.apply_objects(json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "PropagationPolicy",
        "metadata": {"name": "all", "namespace": namespace},
        "spec": {
            "resourceSelectors": [{"apiVersion": "apps/v1", "kind": "Deployment"}],
            "placement": {},
        },
    }));
    let propagate = |template| {
        [get_eu_member(), get_us_member()]
            .map(|member| karmada.propagate_template(&template, member, |_| {}))
    };
    propagate(karmada.get_object("Namespace", "", &namespace).unwrap());
    let binding_spec = json!({
        "replicas": 2,
        "clusters": [{"name": "eu", "replicas": 2}, {"name": "us", "replicas": 2}],
    });
    for index in 0..chart_count {
        let mut workload = bundle::build_chart(&format!("chart-{index}")).swap_remove(0);
        workload["metadata"]["namespace"] = namespace.as_str().into();
        propagate(karmada.bind_template(
            &karmada.apply_objects(workload),
            "all",
            binding_spec.clone(),
        ));
    }

    timer
        .placeholders
        .insert("KARMADA", karmada.get_kubeconfig_path());
    let build_command = || hub.build_pennant_command();
    let note = "(from a MOCK Karmada)";
    timer.time_commands(
        build_command,
        note,
        &[
            "migrate --from KARMADA",
            "migrate --from KARMADA --take-over",
        ],
    );
    let member_object = get_eu_member()
        .get_object("Deployment", &namespace, "chart-0")
        .unwrap();
    assert!(
        !karmada.has_token("eu") && member_object.get_label(pennant::api::labels::HUB).is_some()
    );
    timer.time_commands(build_command, note, &["migrate --from KARMADA --give-back"]);
}

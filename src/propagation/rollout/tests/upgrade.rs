//! A hub upgrade that rewords a suspension's message changes no manifest and starts no rollout.

use jiff::Timestamp;
use ring::hmac;
use serde_json::{Value, json};

use crate::api::binding::build_binding_manifest;
use crate::api::object::compute_digest;
use crate::manifest::parse_yaml;
use crate::propagation::plan::{
    ObservedState, PlanInput, PropagationPlan, plan_all_objects, plan_template_with_gate,
};
use crate::propagation::rollout::{GateOutput, RemovalGuard, RevisionGate, RolloutStore};

/// A Widget whose replicas are to be divided between eu and us, of which us is suspended.
const OBJECTS: &str = "
- {apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: eu}}
- {apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: us}}
- apiVersion: example.com/v1
  kind: Widget
  metadata: {namespace: shop, name: web}
  spec: {replicas: 6}
- apiVersion: policy.karmada.io/v1alpha1
  kind: PropagationPolicy
  metadata: {namespace: shop, name: web}
  spec:
    resourceSelectors: [{apiVersion: example.com/v1, kind: Widget}]
    placement: {replicaScheduling: {}}
    suspension: {dispatchingOnClusters: {clusterNames: [us]}}
";
/// Makes the Widget divisible, which must not affect manifests that a member has accepted.
const SCALABLE_CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas}}
";
const ROLLOUT_POLICY: &str = "
apiVersion: pennant.dev/v1alpha1
kind: RolloutPolicy
metadata: {namespace: shop, name: web}
spec:
  resourceSelectors: [{apiVersion: example.com/v1, kind: Widget}]
  waves: [{name: all}]
";
const STORED_MESSAGE: &str = "a message that a later release rewords";

/// Plans the Widget as a newly started hub does, with `extra_objects` added to [`OBJECTS`].
fn plan_widget(extra_objects: Vec<Value>) -> (PropagationPlan, Option<GateOutput>) {
    let objects = parse_yaml(OBJECTS).unwrap().as_array().cloned().unwrap();
    let now = Timestamp::UNIX_EPOCH;
    let plan_set = plan_all_objects(objects.into_iter().chain(extra_objects), now);
    assert_eq!(plan_set.validation_errors, []);
    let widget = plan_set
        .templates
        .iter()
        .find(|planned| planned.template.key.kind() == "Widget")
        .unwrap();
    let store = RolloutStore::new(hmac::Key::new(hmac::HMAC_SHA256, b"key"));
    let removal_guard = RemovalGuard::default();
    let mut gate = RevisionGate::new(&store, &removal_guard, &widget.template.key, &|| None);
    let input = PlanInput {
        template: &widget.template,
        prior_binding: widget.prior_binding.as_ref(),
        dependent_demand: &widget.dependent_demand,
        crd_uid: "",
        get_observed_state: &|_| ObservedState::default(),
        now,
    };
    let plan = plan_template_with_gate(&mut gate, &plan_set.context, &input);
    (plan, gate.output)
}

/// The Widget's binding with [`STORED_MESSAGE`] for us, in each revision format, and last with the
/// revision of other manifests. Each has whether its revision matches the Widget.
fn build_stored_bindings() -> [(Value, bool); 3] {
    let (plan, _) = plan_widget(Vec::new());
    let manifest = &plan.find_group("eu").unwrap().manifests()[0];
    let compute_legacy_revision =
        |fingerprint: &str| compute_digest(format!("us\n{STORED_MESSAGE}\neu\n{fingerprint}"));
    [
        (compute_legacy_revision(&manifest.fingerprint), true),
        (plan.compute_revision(), true),
        (compute_legacy_revision("other"), false),
    ]
    .map(|(revision, is_match)| {
        let mut binding = build_binding_manifest(&manifest.key, plan.binding.as_ref().unwrap());
        binding["status"] = json!({"revision": revision, "clusters": [
            {"names": ["eu"], "state": "Applied"},
            {"names": ["us"], "state": "Held", "message": STORED_MESSAGE},
        ]});
        (binding, is_match)
    })
}

#[test]
fn accepted_manifest_is_retained_after_suspension_message_changes() {
    for (binding, is_match) in build_stored_bindings() {
        let (plan, _) = plan_widget(vec![binding, parse_yaml(SCALABLE_CRD).unwrap()]);
        let replicas = plan.find_group("eu").unwrap().manifests()[0].replicas;
        assert_eq!(replicas, Some(if is_match { 6 } else { 3 }));
    }
}

#[test]
fn rollout_baseline_is_retained_after_suspension_message_changes() {
    for (binding, is_match) in build_stored_bindings() {
        let (_, output) = plan_widget(vec![binding, parse_yaml(ROLLOUT_POLICY).unwrap()]);
        let Some(GateOutput::Gated {
            rollout_template, ..
        }) = output
        else {
            panic!("the Widget is not gated");
        };
        assert_eq!(rollout_template.baseline.is_some(), is_match);
    }
}

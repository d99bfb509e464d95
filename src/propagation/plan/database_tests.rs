//! Tests of database rendering through the planner.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    DatabaseTask, DependentDemand, ObservedState, PlanContext, PlanInput, plan_all_objects,
    plan_template,
};
use crate::api::binding::build_binding_manifest;
use crate::api::object::ObjectExt;
use crate::database::render::tests::{COMPONENT_POINTER, RenderFixture, RenderedObjects};
use crate::database::render::{GenerationInputs, MemberSecretRecord};

#[test]
fn plan_renders_once_per_distinct_spec_with_unique_member_passwords() {
    let rule = |regions: &str, memory: &str| {
        format!(
            "{{targetCluster: {{fieldSelector: {{matchExpressions: [{{key: region, operator: In, \
             values: [{regions}]}}]}}}}, overriders: {{plaintext: [{{operator: replace, path: \
             {COMPONENT_POINTER}/resources/limits/memory, value: {memory}}}]}}}}"
        )
    };
    let policy = |kind: &str, spec: &str| {
        format!(
            "{{apiVersion: policy.karmada.io/v1alpha1, kind: {kind}, metadata: {{name: books, \
             namespace: shop}}, spec: {{resourceSelectors: [{{apiVersion: \
             apps.kubeblocks.io/v1alpha1, kind: Cluster}}], {spec}}}}}"
        )
    };
    // The last rule changes nothing, so its region shares a render with the one that has no rule.
    let rules = [rule("r0", "4Gi"), rule("r1", "2Gi"), rule("r2", "1Gi")].join(", ");
    let mut fixture = RenderFixture::new()
        .with_object(&policy("PropagationPolicy", "placement: {}"))
        .with_object(&policy(
            "OverridePolicy",
            &format!("overrideRules: [{rules}]"),
        ));
    fixture.objects.push(fixture.database.clone());
    fixture.objects.extend((0..100).map(|index| {
        json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": format!("m{index}")},
            "spec": {"region": format!("r{}", index % 4)},
        })
    }));
    let now = Timestamp::UNIX_EPOCH;
    let plan_set = plan_all_objects(fixture.objects, now);
    let template = &plan_set
        .templates
        .iter()
        .find(|entry| entry.template.key.name() == "books")
        .unwrap()
        .template;
    let plan_database = |context: &PlanContext| {
        plan_template(
            context,
            &PlanInput {
                template,
                prior_binding: None,
                dependent_demand: &DependentDemand::default(),
                crd_uid: "",
                get_observed_state: &|_| ObservedState::default(),
                now,
            },
        )
    };

    let mut context = plan_set.context;
    context.hub_cluster_uid = Some("hub".into());
    let first = plan_database(&context);
    assert!(
        first
            .groups
            .iter()
            .all(|group| group.manifests().is_empty()),
        "manifests were dispatched before the passwords were stored"
    );
    let mut renders = HashSet::new();
    for (seed, (member, task)) in (0..).zip(&first.expansion.database.tasks) {
        let DatabaseTask::Adopt {
            rendered_database, ..
        } = task
        else {
            panic!("expected only Adopt tasks for a new database")
        };
        renders.insert(Arc::as_ptr(rendered_database));
        let inputs = GenerationInputs {
            now,
            seed: [seed; 32],
            generate_key: rcgen::KeyPair::generate,
        };
        let secret = MemberSecretRecord::from_member_objects(rendered_database, &[], None, &inputs)
            .unwrap()
            .to_secret(&template.key, member);
        context
            .catalog
            .insert(&secret.to_key(), &secret.to_string().into());
    }
    assert_eq!(renders.len(), 3);

    let second = plan_database(&context);
    assert!(second.expansion.database.tasks.is_empty());
    let dispatched = second.groups.iter().map(|group| {
        RenderedObjects(
            group
                .manifests()
                .iter()
                .map(|object| object.parse_object())
                .collect(),
        )
    });
    let passwords: HashSet<_> = dispatched
        .map(|objects| objects.decode_credential()["password"].clone())
        .collect();
    assert_eq!(passwords.len(), 100);
}

#[test]
fn cross_namespace_descriptor_exposes_endpoint_without_credentials() {
    let plan = |descriptor: &str| {
        let text = format!(
            "---
{{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {{name: eu}}}}
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata: {{name: all, namespace: shop}}
spec: {{resourceSelectors: [{{apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster}}], \
             propagateDeps: true}}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata: {{name: proxy}}
spec:
  componentDefs:
  - name: proxy
    workloadType: Stateless
    serviceRefDeclarations: [{{name: store, serviceRefDeclarationSpecs: [{{serviceKind: redis, \
             serviceVersion: '7'}}]}}]
    configSpecs: [{{name: config, templateRef: config, namespace: shop, volumeName: config}}]
    podSpec: {{containers: [{{name: proxy, image: proxy, volumeMounts: [{{name: config, mountPath: \
             /etc/proxy}}]}}]}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{name: config, namespace: shop}}
data: {{all.txt: '{{{{ toJson $.component.serviceReferences }}}}'}}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: Cluster
metadata: {{name: proxy-db, namespace: shop}}
spec:
  clusterDefinitionRef: proxy
  terminationPolicy: Delete
  componentSpecs:
  - {{name: proxy, componentDefRef: proxy, serviceRefs: [{{name: store, namespace: bank, \
             serviceDescriptor: ledger}}]}}
---
{{apiVersion: v1, kind: Secret, metadata: {{name: vault, namespace: bank}}, stringData: {{key: \
             hunter2}}}}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ServiceDescriptor
metadata: {{name: ledger, namespace: bank}}
spec: {{serviceKind: redis, serviceVersion: '7', {descriptor}}}"
        );
        let objects = crate::manifest::parse_manifests("", &text)
            .unwrap()
            .into_iter()
            .map(|document| document.object);
        let templates = plan_all_objects(objects, Timestamp::UNIX_EPOCH).templates;
        let groups = templates.iter().flat_map(|entry| &entry.plan.groups);
        format!(
            "{:?}",
            groups.map(|group| &group.outcome).collect::<Vec<_>>()
        )
    };
    let dispatched = plan("endpoint: {value: ledger.example}, auth: {password: {value: hunter2}}");
    assert!(
        dispatched.contains("ledger.example") && !dispatched.contains("hunter2"),
        "{dispatched}"
    );
    let rejected = plan("endpoint: {valueFrom: {secretKeyRef: {name: vault, key: key}}}");
    assert!(
        rejected.contains("a Secret of another namespace, which is not allowed"),
        "{rejected}"
    );
}

#[test]
fn database_keeps_its_agent_after_its_roles_field_is_removed() {
    let plan_database = |spec_patch: &str, binding: Option<Value>| {
        let mut fixture = RenderFixture::new()
            .patch_component_definition("pennant: {agent: postgresql}")
            .with_object(include_str!("../../../policies/databases/agent.yaml"))
            .with_object(
                "{apiVersion: policy.karmada.io/v1alpha1, kind: PropagationPolicy, metadata: \
                 {name: books, namespace: shop}, spec: {resourceSelectors: [{apiVersion: \
                 apps.kubeblocks.io/v1alpha1, kind: Cluster}], placement: {}}}",
            )
            .with_object(
                "{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: eu}}",
            )
            .patch_database("/spec", spec_patch);
        let key = fixture.database.to_key();
        fixture.objects.push(fixture.database.clone());
        fixture.objects.extend(binding);
        let mut templates = plan_all_objects(fixture.objects, Timestamp::UNIX_EPOCH).templates;
        templates.retain(|planned| planned.template.key == key);
        let plan = &templates[0].plan;
        let has_agent = (plan.groups[0].manifests().iter())
            .any(|manifest| manifest.json().contains("run-agent"));
        let binding = build_binding_manifest(&key, plan.binding.as_ref().unwrap());
        (has_agent, Some(binding))
    };
    let (has_agent, mut binding) = plan_database("{}", None);
    assert!(!has_agent);
    for spec_patch in ["{roles: [{name: reports}]}", "{}", "{}"] {
        let has_agent;
        (has_agent, binding) = plan_database(spec_patch, binding);
        assert!(has_agent, "{spec_patch}");
    }
}

use jiff::Timestamp;
use serde_json::json;

use super::*;
use crate::api::binding::{self, RemovalAction};
use crate::manifest::parse_yaml;
use crate::propagation::plan::{PlannedTemplate, plan_all_objects};

/// An object of a type such as `apps/v1/Deployment`, with `fields` in flow style merged in.
fn build_object(type_name: &str, namespace: &str, name: &str, fields: &str) -> Value {
    let (api_version, kind) = type_name.rsplit_once('/').unwrap();
    let mut object = json!({
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"namespace": namespace, "name": name},
    });
    json_patch::merge(&mut object, &parse_yaml(&format!("{{{fields}}}")).unwrap());
    object
}

fn build_policy(name: &str, selectors: &str, fields: &str) -> Value {
    let spec = format!("spec: {{resourceSelectors: [{selectors}], placement: {{}}, {fields}}}");
    build_object(
        "policy.karmada.io/v1alpha1/PropagationPolicy",
        "shop",
        name,
        &spec,
    )
}

/// Plans `objects` for cluster `eu`, whose credential is Secret `shop/eu`. Returns the first's
/// plan.
fn plan_first_object(objects: &[Value]) -> PlannedTemplate {
    let spec = "spec: {syncMode: Push, apiEndpoint: 'https://127.0.0.1:1', secretRef: {namespace: \
                shop, name: eu}}";
    let cluster = build_object("cluster.karmada.io/v1alpha1/Cluster", "", "eu", spec);
    let plan_set = plan_all_objects(
        objects.iter().cloned().chain([cluster]),
        Timestamp::UNIX_EPOCH,
    );
    assert_eq!(plan_set.validation_errors, []);
    plan_set
        .templates
        .into_iter()
        .find(|entry| entry.template.key == objects[0].to_key())
        .unwrap()
}

fn build_binding(entry: &PlannedTemplate) -> Value {
    binding::build_binding_manifest(&entry.template.key, entry.plan.binding.as_ref().unwrap())
}

const WILDCARD_SELECTOR: &str = "{apiVersion: '*', kind: '*'}";

#[test]
fn exclusion_detects_hub_owned_objects_by_field_manager() {
    const ROLE: &str = "rbac.authorization.k8s.io/v1/ClusterRole";
    const CRD: &str = "apiextensions.k8s.io/v1/CustomResourceDefinition";
    let format_entry = |manager: &str, field: &str| {
        format!("{{manager: {manager}, fieldsV1: {{'f:{field}': {{}}}}}}")
    };
    let managed_fields =
        |entries: &[String]| format!("uid: u, managedFields: [{}]", entries.join(", "));
    let bootstrapping = "labels: {kubernetes.io/bootstrapping: rbac-defaults}";
    let managed_by = "labels: {app.kubernetes.io/managed-by: pennant}";
    let by_user = format_entry("helm", "data");
    let status_entry =
        "{manager: kube-apiserver, subresource: status, fieldsV1: {'f:status': {}}}".to_owned();
    for (type_name, namespace, name, metadata, expected) in [
        (
            ROLE,
            "",
            "system:node",
            managed_fields(&[format_entry("kube-apiserver", "rules"), by_user.clone()]),
            true,
        ),
        (
            ROLE,
            "",
            "system:node",
            format!("uid: u, {bootstrapping}"),
            true,
        ),
        (
            ROLE,
            "",
            "system:coredns",
            format!(
                "{}, {bootstrapping}",
                managed_fields(&[format_entry("helm", "rules")])
            ),
            false,
        ),
        (ROLE, "", "system:coredns", bootstrapping.to_owned(), false),
        (ROLE, "", "view", String::new(), true),
        (ROLE, "", "reader", managed_by.to_owned(), false),
        (
            ROLE,
            "",
            "reader",
            format!("{managed_by}, annotations: {{pennant.dev/hash: a}}"),
            true,
        ),
        (
            ROLE,
            "",
            "reader",
            format!("{managed_by}, annotations: {{pennant.dev/hash: a, pennant.dev/binding: b}}"),
            false,
        ),
        (
            CRD,
            "",
            "clusters.cluster.karmada.io",
            managed_by.to_owned(),
            true,
        ),
        (
            CRD,
            "",
            "widgets.example.com",
            managed_fields(&[by_user.clone(), status_entry]),
            false,
        ),
        (
            "v1/Secret",
            "shop",
            "token",
            managed_fields(&[by_user.clone(), format_entry("kube-apiserver", "metadata")]),
            false,
        ),
        (
            "v1/Secret",
            "shop",
            "token",
            managed_fields(&[by_user, format_entry("kube-controller-manager", "data")]),
            false,
        ),
        (
            "v1/Pod",
            "shop",
            "web-1",
            managed_fields(&[format_entry("kube-controller-manager", "spec")]),
            true,
        ),
        (
            "v1/Secret",
            "kube-system",
            "bootstrap-token-abcdef",
            String::new(),
            true,
        ),
        ("v1/Secret", "kube-system", "cloud", String::new(), false),
        ("v1/Endpoints", "default", "kubernetes", String::new(), true),
        ("v1/Service", "shop", "kubernetes", String::new(), false),
        ("v1/Namespace", "", "kube-flannel", String::new(), false),
    ] {
        let object = build_object(
            type_name,
            namespace,
            name,
            &format!("metadata: {{{metadata}}}"),
        );
        assert_eq!(
            ResourceTemplate::new(object.clone()).exclusion,
            expected.then_some(ExclusionReason::HubOwned),
            "{object}"
        );
    }
}

#[test]
fn policy_claims_helm_releases_and_credentials_only_by_name() {
    let release = "metadata: {labels: {owner: helm}}";
    for (type_name, name, fields, exclusion) in [
        (
            "v1/Secret",
            "sh.helm.release.v1.shop.v1",
            release,
            ExclusionReason::HelmRelease,
        ),
        (
            "v1/ConfigMap",
            "sh.helm.release.v1.shop.v1",
            release,
            ExclusionReason::HelmRelease,
        ),
        ("v1/Secret", "eu", "", ExclusionReason::MemberCredential),
    ] {
        let object = build_object(type_name, "shop", name, fields);
        let wildcard_policy = build_policy("broad", WILDCARD_SELECTOR, "priority: 9");
        let wildcard_plan = plan_first_object(&[object.clone(), wildcard_policy.clone()]).plan;
        assert_eq!(
            (wildcard_plan.binding, wildcard_plan.scheduled.message),
            (None, exclusion.to_string())
        );

        let named_policy = build_policy(
            "named",
            &format!("{{apiVersion: v1, kind: '*', name: {name}}}"),
            "",
        );
        assert_eq!(
            plan_first_object(&[object, wildcard_policy, named_policy])
                .plan
                .policy
                .unwrap()
                .key
                .name(),
            "named"
        );
    }
}

#[test]
fn exclusion_removes_member_objects_only_for_hub_only_label() {
    let pod =
        "spec: {containers: [{name: a, image: a, envFrom: [{configMapRef: {name: settings}}]}]}";
    let pod = build_object("v1/Pod", "shop", "web", pod);
    let as_dependency = build_policy("pods", "{apiVersion: v1, kind: Pod}", "propagateDeps: true");
    let by_server = "managedFields: [{manager: kube-apiserver, fieldsV1: {'f:data': {}}}]";
    for policy in [build_policy("all", WILDCARD_SELECTOR, ""), as_dependency] {
        let build_settings = |metadata: &str| {
            build_object(
                "v1/ConfigMap",
                "shop",
                "settings",
                &format!("metadata: {{{metadata}}}"),
            )
        };
        let binding = build_binding(&plan_first_object(&[
            build_settings(""),
            pod.clone(),
            policy.clone(),
        ]));
        let replan = |metadata| {
            plan_first_object(&[
                build_settings(metadata),
                pod.clone(),
                policy.clone(),
                binding.clone(),
            ])
            .plan
        };

        let suspended_plan = replan(by_server);
        assert_eq!(
            suspended_plan.scheduled.message,
            ExclusionReason::HubOwned.to_string()
        );
        assert!(suspended_plan.find_group("eu").unwrap().is_suspended());
        assert_eq!(suspended_plan.binding.unwrap().pending_removals, []);

        let removal_spec = replan("labels: {pennant.dev/hub-only: 'true'}")
            .binding
            .unwrap();
        assert!(removal_spec.list_target_clusters().is_empty());
        assert_eq!(
            removal_spec.pending_removals[0].decision.action,
            RemovalAction::Delete
        );
    }
}

#[test]
fn select_template_version_prefers_selected_then_source_version() {
    let managed_fields = "metadata: {managedFields: [{manager: helm, apiVersion: example.com/v1, \
                          fieldsV1: {'f:spec': {}}}]}";
    let versions = ["v1", "v1beta1", "v2"].map(|version| {
        ResourceTemplate::new(build_object(
            &format!("example.com/{version}/Widget"),
            "shop",
            "w",
            managed_fields,
        ))
    });
    let wildcard_policy = build_policy("all", WILDCARD_SELECTOR, "");
    let beta = "{apiVersion: example.com/v1beta1, kind: Widget, name: w}";
    let bound_to_v2 = ResourceBinding::from_object(&build_binding(&plan_first_object(&[
        versions[2].parse_object(),
        wildcard_policy.clone(),
    ])))
    .ok();
    for (competing_policy, binding, expected) in [
        (None, None, "v1"),
        (None, bound_to_v2.as_ref(), "v1"),
        (Some(build_policy("beta", beta, "")), None, "v1beta1"),
        (
            Some(build_policy("beta", beta, "")),
            bound_to_v2.as_ref(),
            "v1",
        ),
        (
            Some(build_policy(
                "beta",
                beta,
                "priority: 1, preemption: Always",
            )),
            bound_to_v2.as_ref(),
            "v1beta1",
        ),
    ] {
        let mut context = PlanContext::default();
        for policy in competing_policy.iter().chain([&wildcard_policy]) {
            context.insert_object(policy).unwrap();
        }
        assert_eq!(
            context
                .select_template_version(&versions, binding)
                .unwrap()
                .api_version,
            format!("example.com/{expected}"),
            "{competing_policy:?}"
        );
    }
}

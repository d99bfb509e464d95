//! Objects that would affect the hub are stored disabled, and restored to their original form.

use std::sync::LazyLock;

use pennant::api::object::ObjectExt;
use pennant::propagation::interpreter::inert::{
    HUB_ONLY_LABEL, describe_hub_effect, is_disabled_admission, restore_original_object,
};
use pennant::sandbox::executables::Executable;
use serde_json::{Value, json};

use super::{build_ingress, get_reference_server, strip_added_fields};
use crate::harness::{
    CommandRunner, IntoManifests, TestHub, TestServer, assert_stays_true, create_temp_directory,
    get_eu_member, wait_until,
};

/// A hub with only the chart's RBAC permissions, started after objects were stored without
/// Pennant's admission policies. Those are named `stored`, and their webhooks and policy match
/// every write.
pub(super) fn get_upgraded_hub() -> &'static TestHub {
    static HUB: LazyLock<TestHub> = LazyLock::new(|| {
        let server = TestServer::start_hub();
        server.apply_objects(include_str!("../../../deploy/chart/files/rbac.yaml"));
        let mut kubeconfig: Value =
            serde_json::from_slice(&std::fs::read(server.get_kubeconfig_path()).unwrap()).unwrap();
        kubeconfig["users"][0]["user"]["as"] = "pennant-hub".into();
        let path = create_temp_directory("controller").join("kubeconfig");
        std::fs::write(&path, kubeconfig.to_string()).unwrap();
        server.apply_objects(super::services::STORED_SERVICE);
        server.apply_objects(build_extensions("stored", "*", BackendVariant::Service));
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "blocked"}});
        wait_until("the stored objects block writes", || {
            server.try_apply_objects(&namespace).is_err()
        });
        TestHub::start_on_server(
            server,
            &[
                "--leader-elect=false",
                "--kubeconfig",
                path.to_str().unwrap(),
            ],
        )
    });
    &HUB
}

#[derive(Clone, Copy, PartialEq)]
enum BackendVariant {
    Service,
    /// Different values, a CA bundle, and its own match conditions.
    OtherService,
    /// No APIService backend and no conversion webhook.
    NoService,
}

/// One object of each kind that affects an API server. The admission objects match `resource`.
fn build_extensions(name: &str, resource: &str, variant: BackendVariant) -> Vec<Value> {
    let rule = format!(
        "{{apiGroups: ['*'], apiVersions: ['*'], operations: [CREATE, UPDATE], resources: ['{resource}'], scope: '*'}}"
    );
    let is_other = variant == BackendVariant::OtherService;
    let (service, trust, conditions, level) = if is_other {
        (
            "{namespace: default, name: other}",
            "caBundle: Y2E=",
            "matchConditions: [{name: own, expression: 'true'}],",
            "catch-all",
        )
    } else {
        (
            "{namespace: default, name: absent, port: 8443}",
            "insecureSkipTLSVerify: true",
            "",
            "global-default",
        )
    };
    let mut backend = format!("service: {service}, {trust},");
    let mut conversion = format!(
        "conversion: {{strategy: Webhook, webhook: {{conversionReviewVersions: [v1, v1beta1], clientConfig: {{service: {service}}}}}}},"
    );
    if variant == BackendVariant::NoService {
        backend.clear();
        conversion.clear();
    }
    let any_schema =
        "schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}";
    let admission =
        format!("apiVersion: admissionregistration.k8s.io/v1, metadata: {{name: {name}}}");
    let webhooks = format!(
        "webhooks: [{{name: a.example.com, admissionReviewVersions: [v1], sideEffects: None, {conditions} \
         rules: [{rule}], clientConfig: {{service: {service}}}}}]"
    );
    [
        format!(
            "{{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {{name: v1.{name}.example.com}}, \
             spec: {{{backend} group: {name}.example.com, version: v1, groupPriorityMinimum: 1, versionPriority: 1}}}}"
        ),
        format!(
            "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: things.{name}.example.org}}, \
             spec: {{{conversion} group: {name}.example.org, scope: Cluster, names: {{kind: Thing, plural: things}}, versions: [\
             {{name: v1, served: true, storage: true, {any_schema}}}, {{name: v2, served: true, storage: false, {any_schema}}}, \
             {{name: v3, served: {}, storage: false, schema: {{openAPIV3Schema: {{type: object}}}}}}]}}}}",
            !is_other
        ),
        format!(
            "{{apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: FlowSchema, metadata: {{name: {name}}}, \
             spec: {{priorityLevelConfiguration: {{name: {level}}}}}}}"
        ),
        format!(
            "{{{admission}, kind: ValidatingAdmissionPolicy, spec: {{{conditions} paramKind: {{apiVersion: v1, kind: ConfigMap}}, \
             matchConstraints: {{matchPolicy: Equivalent, namespaceSelector: {{}}, objectSelector: {{}}, resourceRules: [{rule}]}}, \
             validations: [{{expression: 'false'}}]}}}}"
        ),
        format!(
            "{{{admission}, kind: ValidatingAdmissionPolicyBinding, spec: {{policyName: {name}, validationActions: [Deny], \
             paramRef: {{namespace: default, name: absent, parameterNotFoundAction: Deny}}}}}}"
        ),
        format!("{{{admission}, kind: MutatingWebhookConfiguration, {webhooks}}}"),
        format!("{{{admission}, kind: ValidatingWebhookConfiguration, {webhooks}}}"),
    ]
    .into_iter()
    .flat_map(IntoManifests::into_objects)
    .collect()
}

fn format_list(objects: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

pub(super) fn run_kubectl(server: &TestServer, command: &str, input: &str) {
    server
        .build_tool_command(Executable::Kubectl)
        .args(command.split(' '))
        .run_with_input(input)
        .expect_success();
}

/// Waits until `object` is fully disabled on the hub, and returns the stored object.
fn wait_until_disabled(hub: &TestHub, object: &Value) -> Value {
    let stored = hub.wait_for_object(object.kind(), "", object.name(), |stored| {
        !stored.kind().ends_with("AdmissionPolicy")
            || pennant::propagation::interpreter::inert::build_policy_patch(stored, &[]).is_none()
    });
    assert_eq!(describe_hub_effect(&stored), None, "{stored}");
    stored
}

#[track_caller]
fn assert_restored(hub: &TestHub, objects: &[Value], step: &str) {
    for object in objects {
        let mut restored = wait_until_disabled(hub, object);
        restore_original_object(&mut restored);
        let expected = get_reference_server()
            .get_object(object.kind(), "", object.name())
            .unwrap();
        assert_eq!(
            strip_added_fields(restored),
            strip_added_fields(expected),
            "after {step}"
        );
    }
}

#[test]
fn restore_original_matches_reference_server_for_every_write_method() {
    let hub = get_upgraded_hub();
    let reference = get_reference_server();
    let build = |variant| build_extensions("written", "limitranges", variant);
    let run_on_both = |command: &str, objects: &[Value]| {
        for server in [&hub.server, reference] {
            run_kubectl(server, command, &format_list(objects));
        }
        assert_restored(hub, objects, command);
    };
    for command in ["apply -f -", "apply --server-side -f -", "replace -f -"] {
        for variant in [
            BackendVariant::Service,
            BackendVariant::OtherService,
            BackendVariant::NoService,
            BackendVariant::Service,
        ] {
            run_on_both(command, &build(variant));
        }
    }
    let objects = build(BackendVariant::Service);
    run_on_both("apply --server-side --field-manager=second -f -", &objects);
    run_on_both("annotate -f - edited=yes", &objects);
    for (index, patch) in [
        (0, json!({"service": {"name": "patched"}})),
        (
            0,
            json!({"service": {"port": 443}, "caBundle": "Y2E=", "insecureSkipTLSVerify": null}),
        ),
        (
            1,
            json!({"conversion": {"webhook": {"clientConfig": {"service": {"path": "/convert"}}}}}),
        ),
    ] {
        run_on_both(
            &format!("patch -f - --type=merge --patch={}", json!({"spec": patch})),
            &objects[index..=index],
        );
    }

    run_kubectl(
        hub,
        &format!("label -f - {HUB_ONLY_LABEL}=true"),
        &format_list(&objects),
    );
    for object in &objects {
        let expected = strip_added_fields(
            reference
                .get_object(object.kind(), "", object.name())
                .unwrap(),
        );
        hub.wait_for_object(object.kind(), "", object.name(), |stored| {
            strip_added_fields(stored.clone()) == expected
        });
    }
    let limit_range = "{apiVersion: v1, kind: LimitRange, metadata: {name: a}}";
    wait_until("hub-only objects affect the hub", || {
        hub.try_apply_objects(limit_range).is_err()
    });
    run_kubectl(
        hub,
        &format!("label -f - {HUB_ONLY_LABEL}-"),
        &format_list(&objects),
    );
    assert_restored(hub, &objects, "removing the label");
    wait_until("the objects are disabled again", || {
        hub.try_apply_objects(limit_range)
    });

    for server in [&hub.server, reference] {
        run_kubectl(server, "delete -f -", &format_list(&objects));
    }
    for variant in [
        BackendVariant::Service,
        BackendVariant::OtherService,
        BackendVariant::NoService,
    ] {
        for server in [&hub.server, reference] {
            server
                .build_pennant_command()
                .args(["apply", "-f", "-"])
                .run_with_input(format_list(&build(variant)))
                .expect_success();
        }
        assert_restored(hub, &objects, "pennant apply");
    }
}

#[test]
fn hub_disables_objects_stored_before_admission_policies() {
    let hub = get_upgraded_hub();
    for object in build_extensions("stored", "*", BackendVariant::Service) {
        let mut restored = wait_until_disabled(hub, &object);
        restore_original_object(&mut restored);
        assert!(
            crate::harness::contains_fields(&restored, &object),
            "{restored}"
        );
    }
    hub.apply_objects(build_ingress("default"));
    assert!(
        hub.get_object("ClusterRole", "", "pennant-edit").is_some(),
        "{}",
        hub.read_log()
    );

    // v2 has the storage version's schema. v3 does not, and a write to it would lose fields.
    hub.apply_objects(
        "{apiVersion: stored.example.org/v2, kind: Thing, metadata: {name: a}, spec: {size: 1}}",
    );
    let read_at = |version: &str| {
        hub.send_request(pennant::runtime::client::ApiRequest::get(format!(
            "/apis/stored.example.org/{version}/things/a"
        )))
    };
    assert_eq!(read_at("v1").unwrap()["spec"]["size"], 1);
    assert_eq!(read_at("v3").unwrap_err().code(), Some(404));

    let policy = hub
        .get_object(
            "ValidatingAdmissionPolicy",
            "",
            "deletion-protected.pennant.dev",
        )
        .unwrap();
    assert!(!is_disabled_admission(&policy));
}

#[test]
fn mutating_policy_does_not_mutate_templates() {
    let hub = get_upgraded_hub();
    let policy = hub.apply_objects(
        r#"{apiVersion: admissionregistration.k8s.io/v1beta1, kind: MutatingAdmissionPolicy, metadata: {name: alter},
            spec: {reinvocationPolicy: Never,
              matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [configmaps]}]},
              mutations: [{patchType: JSONPatch, jsonPatch: {expression: "[JSONPatch{op: 'add', path: '/data', value: {'a': 'b'}}]"}}]}}"#,
    );
    assert!(is_disabled_admission(&wait_until_disabled(hub, &policy)));
    hub.apply_objects(
        "{apiVersion: admissionregistration.k8s.io/v1beta1, kind: MutatingAdmissionPolicyBinding, metadata: {name: alter}, \
          spec: {policyName: alter}}",
    );
    let is_altered = || {
        hub.apply_objects("{apiVersion: v1, kind: ConfigMap, metadata: {name: altered}}")["data"]
            .is_object()
    };
    assert_stays_true("the ConfigMap is stored as written", || !is_altered());
    hub.patch_object(
        "MutatingAdmissionPolicy",
        "",
        "alter",
        json!({"metadata": {"labels": {HUB_ONLY_LABEL: "true"}}}),
    );
    wait_until("the hub-only policy is enforced", is_altered);
    hub.delete_object("MutatingAdmissionPolicy", "", "alter");
}

#[test]
fn apply_warns_of_hub_effects_without_admission_policies() {
    let input = format_list(&build_extensions(
        "warned",
        "limitranges",
        BackendVariant::Service,
    ));
    let run_apply = |server: &TestServer| {
        server
            .build_pennant_command()
            .args(["apply", "--dry-run", "-f", "-"])
            .run_with_input(&input)
    };
    let output = run_apply(get_eu_member());
    for effect in [
        "webhooks are also called on the hub",
        "namespace deletion",
        "conversion webhook",
        "throttle",
    ] {
        assert!(output.stderr.contains(effect), "{effect}: {output:?}");
    }
    let output = run_apply(get_upgraded_hub());
    assert_eq!((output.exit_code, output.stderr.as_str()), (0, ""));
}

#[test]
fn validating_policy_is_active_only_while_its_bindings_cannot_deny() {
    let hub = get_upgraded_hub();
    let admission = "apiVersion: admissionregistration.k8s.io/v1, metadata: {name: advice}";
    hub.apply_objects(format!(
        "{{{admission}, kind: ValidatingAdmissionPolicy, spec: {{validations: [{{expression: 'false'}}], \
         matchConstraints: {{resourceRules: [{{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [limitranges]}}]}}}}}}"
    ));
    for (action, expected_disabled) in [("Deny", true), ("Warn", false), ("Deny", true)] {
        hub.apply_objects(format!(
            "{{{admission}, kind: ValidatingAdmissionPolicyBinding, spec: {{policyName: advice, validationActions: [{action}]}}}}"
        ));
        hub.wait_for_object("ValidatingAdmissionPolicy", "", "advice", |stored| {
            is_disabled_admission(stored) == expected_disabled
        });
    }
}

//! Writes to a member whose API server, admission and controllers also modify the objects.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use pennant::runtime::client::{ApiRequest, ApplyOptions, WriteMode};

use super::*;
use crate::harness::{
    IntoManifests, assert_stays_true, assert_stays_true_for, block_on, wait_until,
};

const CONTAINER_POINTER: &str = "/spec/template/spec/containers/0";

/// A hub with one private member, `eu`, and one namespace.
struct MemberWriteFixture {
    hub: TestHub,
    member: TestServer,
    namespace: String,
}

impl MemberWriteFixture {
    fn new() -> Self {
        let hub = TestHub::start_without_members();
        let member = TestServer::start_member("eu");
        hub.add_member(&member);
        let namespace = hub.create_namespace("writes");
        member.wait_for_object("Namespace", "", &namespace, |_| true);
        Self {
            hub,
            member,
            namespace,
        }
    }

    /// `type_name` has the form `apps/v1/Deployment`. `fields` is the body of a YAML flow mapping.
    fn build_object(&self, type_name: &str, name: &str, fields: &str) -> Value {
        let (api_version, kind) = type_name.rsplit_once('/').unwrap();
        let text = format!(
            "{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: {name}}}, {fields}}}"
        );
        let mut object = text.into_objects().remove(0);
        if pennant::manifest::is_namespaced(api_version, kind) != Some(false) {
            object["metadata"]["namespace"] = self.namespace.as_str().into();
        }
        object
    }

    fn build_deployment(&self, name: &str, container_fields: &str, pod_fields: &str) -> Value {
        let pod = format!(
            "{{containers: [{{name: app, image: 'web:1', {container_fields}}}], {pod_fields}}}"
        );
        let labels = format!("{{app: {name}}}");
        let template = format!("{{metadata: {{labels: {labels}}}, spec: {pod}}}");
        let spec = format!(
            "spec: {{replicas: 2, selector: {{matchLabels: {labels}}}, template: {template}}}"
        );
        self.build_object("apps/v1/Deployment", name, &spec)
    }

    fn apply_template(&self, object: &Value, mode: WriteMode) -> Value {
        let options = ApplyOptions {
            field_manager: "test",
            mode,
        };
        block_on(self.hub.client.apply_manifest(
            &self.hub.wait_for_resource(object.kind()),
            object,
            options,
        ))
        .unwrap()
    }

    /// Stores `object` with a policy that adopts an existing member object.
    fn store_template(&self, object: &Value) {
        self.apply_template(object, WriteMode::Persist);
        let mut policy = build_propagation_policy(
            object.namespace(),
            object.name(),
            &[build_name_selector(object)],
            &[],
        );
        policy["spec"]["conflictResolution"] = "Overwrite".into();
        self.hub.apply_objects(policy);
    }

    #[track_caller]
    fn propagate_object(&self, object: &Value) -> Value {
        self.store_template(object);
        self.wait_for_state(object, "Applied");
        self.get_member_object(object)
    }

    /// Stores a merge override. Tests need one to change a field that is immutable on the hub too.
    fn store_override(&self, object: &Value, patch: Value) {
        let spec = json!({
            "resourceSelectors": [build_name_selector(object)],
            "overrideRules": [{"overriders": {"merge": patch}}],
        });
        self.hub.apply_objects(build_policy(
            "OverridePolicy",
            object.namespace(),
            object.name(),
            spec,
        ));
    }

    fn get_member_object(&self, object: &Value) -> Value {
        self.member
            .get_object(object.kind(), object.namespace(), object.name())
            .unwrap()
    }

    /// Applies `edits` as another field manager. `Value::Null` removes the field at the pointer.
    fn edit_member_object(&self, object: &Value, edits: &[(&str, Value)]) {
        let build_operation = |(pointer, value): &(&str, Value)| match value {
            Value::Null => json!({"op": "remove", "path": pointer}),
            _ => json!({"op": "add", "path": pointer, "value": value}),
        };
        let path = self
            .member
            .build_object_path(object.kind(), object.namespace(), object.name());
        let operations = edits.iter().map(build_operation).collect();
        self.member
            .send_request(ApiRequest::json_patch(path, &operations).with_field_manager("other"))
            .unwrap();
    }

    #[track_caller]
    fn wait_for_field(&self, object: &Value, pointer: &str, expected: Value) -> Value {
        let has_value = |member_object: &Value| {
            *member_object.pointer(pointer).unwrap_or(&Value::Null) == expected
        };
        self.member
            .wait_for_object(object.kind(), object.namespace(), object.name(), has_value)
    }

    #[track_caller]
    fn wait_for_state(&self, object: &Value, state: &str) -> String {
        let binding = wait_until("the binding exists", || {
            block_on(self.hub.client.get_binding(&object.to_key())).unwrap()
        });
        wait_for_sync_state(
            &self.hub,
            object.namespace(),
            &binding.metadata.name,
            "eu",
            state,
        )
    }

    /// Labels the template, waits for propagation, and returns the member object.
    #[track_caller]
    fn relabel_template(&self, object: &Value, value: &str) -> Value {
        let patch = json!({"metadata": {"labels": {"revision": value}}});
        self.hub
            .patch_object(object.kind(), object.namespace(), object.name(), patch);
        self.wait_for_field(object, "/metadata/labels/revision", value.into())
    }

    /// Installs an admission policy that requires `expression`, and waits until `probe` is denied.
    fn enforce_policy(
        &self,
        resource: &str,
        expression: &str,
        message_expression: &str,
        probe: ApiRequest,
    ) {
        let rule = json!({
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "operations": ["*"],
            "resources": [resource],
        });
        let validation = json!({"expression": expression, "messageExpression": message_expression});
        let policy =
            json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
        let binding = json!({"policyName": resource, "validationActions": ["Deny"]});
        for (kind, spec) in [
            ("ValidatingAdmissionPolicy", policy),
            ("ValidatingAdmissionPolicyBinding", binding),
        ] {
            let type_name = format!("admissionregistration.k8s.io/v1/{kind}");
            self.member.apply_objects(self.build_object(
                &type_name,
                resource,
                &format!("spec: {spec}"),
            ));
        }
        wait_until("the policy is enforced", || {
            let result = self
                .member
                .send_request(probe.clone().with_param("dryRun", "All"));
            result.is_err_and(|error| error.to_string().contains("ValidatingAdmissionPolicy"))
        });
    }

    /// Defines the kind `Gadget` on both servers, with `spec_schema` as the schema of its `spec`.
    fn define_custom_kind(&self, spec_schema: &str) {
        let schema =
            format!("{{openAPIV3Schema: {{type: object, properties: {{spec: {spec_schema}}}}}}}");
        let spec = format!(
            "spec: {{group: writes.example, scope: Namespaced, names: {{kind: Gadget, plural: gadgets}}, \
             versions: [{{name: v1, served: true, storage: true, schema: {schema}}}]}}"
        );
        let definition = self.build_object(
            "apiextensions.k8s.io/v1/CustomResourceDefinition",
            "gadgets.writes.example",
            &spec,
        );
        for server in [&self.member, &self.hub.server] {
            server.apply_objects(&definition);
            server.wait_for_resource("Gadget");
        }
    }

    #[track_caller]
    fn assert_no_writes_after_restart(&self) {
        let sentinel = build_config_map(&self.namespace, "sentinel", "1");
        self.propagate_object(&sentinel);
        let write_count = wait_until("the writes stop", || {
            let initial_count = self.member.count_writes();
            std::thread::sleep(Duration::from_secs(3));
            (self.member.count_writes() == initial_count).then_some(initial_count)
        });
        self.hub.restart_controller();
        self.relabel_template(&sentinel, "1");
        wait_until("the write is counted", || {
            self.member.count_writes() > write_count
        });
        assert_stays_true_for(Duration::from_secs(5), "only the edit is written", || {
            self.member.count_writes() == write_count + 1
        });
    }
}

fn list_names(list: &Value) -> Vec<&str> {
    pennant::api::object::as_items(list)
        .iter()
        .map(|item| item["name"].as_str().unwrap())
        .collect()
}

#[test]
fn apply_converges_without_repeated_writes_for_valid_objects() {
    let fixture = MemberWriteFixture::new();
    check_duplicate_list_keys(&fixture);
    check_conflicting_fields(&fixture);
    check_empty_values(&fixture);
    fixture.assert_no_writes_after_restart();
}

fn check_duplicate_list_keys(fixture: &MemberWriteFixture) {
    let build_deployment = |suffix: &str| {
        fixture.build_deployment(
            "duplicates",
            &format!(
                "ports: [{{name: web, containerPort: 70}}, {{name: admin, containerPort: 70}}], \
                 env: [{{name: A, value: '-a'}}, {{name: B, value: '$(A)'}}, {{name: A, value: '$(A) {suffix}'}}]"
            ),
            "hostAliases: [{ip: 10.0.0.1, hostnames: [a]}, {ip: 10.0.0.1, hostnames: [b]}], \
             imagePullSecrets: [{name: registry}, {name: registry}]",
        )
    };
    let env_pointer = format!("{CONTAINER_POINTER}/env");
    let get_env = |object: &Value| object.pointer(&env_pointer).unwrap().clone();
    let deployment = build_deployment("-b");
    assert_eq!(
        get_env(&fixture.apply_template(&deployment, WriteMode::DryRun)),
        get_env(&deployment)
    );
    assert_eq!(
        fixture
            .hub
            .get_object("Deployment", &fixture.namespace, "duplicates"),
        None
    );
    let created = fixture.propagate_object(&deployment);
    assert!(
        crate::harness::contains_fields(&created["spec"], &deployment["spec"]),
        "{created:#}"
    );
    assert_eq!(created.generation(), 1);

    fixture.edit_member_object(
        &deployment,
        &[(
            "/spec/template/spec/containers/-",
            json!({"name": "sidecar", "image": "mesh"}),
        )],
    );
    let recorder = fixture
        .member
        .record_watch_events("Deployment", &fixture.namespace);
    let deployment = build_deployment("-c");
    fixture.store_template(&deployment);
    fixture.wait_for_field(&deployment, &env_pointer, get_env(&deployment));
    wait_until("the watch shows the update", || {
        !recorder.get_applied_objects().is_empty()
    });
    assert!(
        recorder
            .get_applied_objects()
            .iter()
            .all(|version| get_env(version) == get_env(&deployment))
    );

    for edit in [
        (&*format!("{env_pointer}/0/value"), json!("drift")),
        (&*format!("{env_pointer}/2"), Value::Null),
    ] {
        fixture.edit_member_object(&deployment, &[edit]);
        fixture.wait_for_field(&deployment, &env_pointer, get_env(&deployment));
    }

    let deduplicated =
        fixture.build_deployment("duplicates", "ports: [{name: web, containerPort: 70}]", "");
    fixture.store_template(&deduplicated);
    let member_object = fixture.wait_for_field(&deduplicated, &env_pointer, Value::Null);
    let pod = &member_object["spec"]["template"]["spec"];
    assert_eq!(list_names(&pod["containers"][0]["ports"]), ["web"]);
    assert_eq!(
        [&pod["hostAliases"], &pod["imagePullSecrets"]],
        [&Value::Null; 2]
    );
    fixture.store_template(&deployment);
    let member_object = fixture.wait_for_field(&deployment, &env_pointer, get_env(&deployment));
    assert_eq!(
        list_names(&member_object["spec"]["template"]["spec"]["containers"]),
        ["app", "sidecar"]
    );
    assert_eq!(
        member_object.get_metadata_field("uid"),
        created.get_metadata_field("uid")
    );

    // A Job's pod template is immutable, so no intermediate write may change the template.
    let mut job = fixture.build_object("batch/v1/Job", "duplicates-job", "spec: {}");
    job["spec"]["template"]["spec"] = deployment["spec"]["template"]["spec"].clone();
    job["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
    fixture.propagate_object(&job);
    job["spec"]["suspend"] = true.into();
    fixture.store_template(&job);
    fixture.wait_for_field(&job, "/spec/suspend", true.into());
}

fn check_conflicting_fields(fixture: &MemberWriteFixture) {
    // Adopt an object that sets another member of four unions, and has non-conflicting fields.
    let existing = fixture.build_deployment(
        "unions",
        "readinessProbe: {tcpSocket: {port: 80}, initialDelaySeconds: 7}, workingDir: /kept, \
         env: [{name: KEPT, value: '1'}, {name: MODE, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]",
        "volumes: [{name: data, configMap: {name: data}}]",
    );
    let original = fixture
        .member
        .send_request(
            ApiRequest::create(
                fixture
                    .member
                    .wait_for_resource("Deployment")
                    .build_collection_path(&fixture.namespace),
                &existing,
            )
            .with_field_manager("other"),
        )
        .unwrap();
    let mut deployment = fixture.build_deployment(
        "unions",
        "readinessProbe: {httpGet: {port: 80}}, env: [{name: MODE, value: fast}], ports: [{name: http, containerPort: 80}]",
        "volumes: [{name: data, emptyDir: {}}, {name: cache, emptyDir: {}}]",
    );
    deployment["spec"]["strategy"] = json!({"type": "Recreate"});
    deployment["metadata"]["annotations"] = json!({"pennant.dev/recreate": "true"});
    let member_object = fixture.propagate_object(&deployment);
    let container = member_object.pointer(CONTAINER_POINTER).unwrap();
    assert_eq!(
        container["env"],
        json!([{"name": "KEPT", "value": "1"}, {"name": "MODE", "value": "fast"}])
    );
    assert_eq!(
        [
            &container["workingDir"],
            &container["readinessProbe"]["initialDelaySeconds"]
        ],
        [&json!("/kept"), &json!(7)]
    );
    assert_eq!(
        member_object["spec"]["template"]["spec"]["volumes"],
        deployment["spec"]["template"]["spec"]["volumes"]
    );
    assert_eq!(
        member_object["spec"]["strategy"],
        json!({"type": "Recreate"})
    );

    // Correct drift in a list item with a unique name, and in an empty union member.
    let ports = container["ports"].clone();
    fixture.edit_member_object(
        &deployment,
        &[(
            &format!("{CONTAINER_POINTER}/ports/0/containerPort"),
            81.into(),
        )],
    );
    fixture.wait_for_field(&deployment, &format!("{CONTAINER_POINTER}/ports"), ports);
    let volume = "/spec/template/spec/volumes/0";
    fixture.edit_member_object(
        &deployment,
        &[
            (&format!("{volume}/emptyDir"), Value::Null),
            (&format!("{volume}/hostPath"), json!({"path": "/"})),
        ],
    );
    fixture.wait_for_field(&deployment, volume, json!({"name": "data", "emptyDir": {}}));

    // An update that removes a volume which a sidecar mounts.
    let mounts =
        json!([{"name": "cache", "mountPath": "/cache"}, {"name": "data", "mountPath": "/data"}]);
    let sidecar = json!({"name": "sidecar", "image": "mesh", "volumeMounts": mounts});
    fixture.edit_member_object(
        &deployment,
        &[("/spec/template/spec/containers/-", sidecar)],
    );
    deployment["spec"]["template"]["spec"]["volumes"]
        .as_array_mut()
        .unwrap()
        .pop();
    fixture.store_template(&deployment);
    let member_object = fixture.wait_for_field(
        &deployment,
        "/spec/template/spec/containers/1/volumeMounts",
        json!([mounts[1]]),
    );
    assert_eq!(
        member_object.get_metadata_field("uid"),
        original.get_metadata_field("uid")
    );

    let spec = "spec: {type: NodePort, ports: [{name: http, port: 80, nodePort: 30080}]}";
    let service = fixture.build_object("v1/Service", "renumbered", spec);
    let original = fixture.propagate_object(&service);
    fixture.edit_member_object(
        &service,
        &[
            ("/spec/ports/0/port", 81.into()),
            ("/spec/ports/-", json!({"name": "extra", "port": 9})),
        ],
    );
    let member_object = fixture.member.wait_for_object(
        "Service",
        &fixture.namespace,
        "renumbered",
        |member_object| {
            pennant::api::object::as_items(&member_object["spec"]["ports"])
                .iter()
                .any(|port| port["port"] == 80)
        },
    );
    let mut names = list_names(&member_object["spec"]["ports"]);
    names.sort_unstable();
    assert_eq!(names, ["extra", "http"]);
    assert_eq!(
        member_object["spec"]["clusterIP"],
        original["spec"]["clusterIP"]
    );
}

fn check_empty_values(fixture: &MemberWriteFixture) {
    let narrow_selector = json!({"matchLabels": {"app": "none"}});
    for (type_name, name, field) in [
        (
            "networking.k8s.io/v1/NetworkPolicy",
            "deny-all",
            "podSelector",
        ),
        ("policy/v1/PodDisruptionBudget", "budget", "selector"),
    ] {
        let object = fixture.build_object(type_name, name, &format!("spec: {{{field}: {{}}}}"));
        let pointer = format!("/spec/{field}");
        fixture.propagate_object(&object);
        for value in [narrow_selector.clone(), Value::Null] {
            fixture.edit_member_object(&object, &[(&pointer, value)]);
            fixture.wait_for_field(&object, &pointer, json!({}));
        }
    }

    let map_schema = "type: object, additionalProperties: {type: string}";
    fixture.define_custom_kind(&format!(
        "{{type: object, x-kubernetes-validations: [{{rule: '!(has(self.git) && has(self.oci))'}}], properties: {{\
         selector: {{{map_schema}, x-kubernetes-map-type: atomic}}, fixed: {{{map_schema}, x-kubernetes-map-type: atomic}}, \
         options: {{{map_schema}}}, git: {{{map_schema}}}, oci: {{{map_schema}}}, allow: {{type: array, items: {{type: string}}}}, \
         tags: {{type: array, items: {{type: string}}, x-kubernetes-list-type: set}}}}}}"
    ));
    let spec =
        "spec: {selector: {}, fixed: {a: b}, options: {}, allow: [], tags: [], oci: {image: a}}";
    let gadget = fixture.build_object("writes.example/v1/Gadget", "gadget", spec);
    fixture.propagate_object(&gadget);
    fixture.edit_member_object(
        &gadget,
        &[
            ("/spec/options/added", "1".into()),
            ("/spec/tags/-", "added".into()),
        ],
    );
    let mut expected = gadget["spec"].clone();
    expected["options"] = json!({"added": "1"});
    expected["tags"] = json!(["added"]);
    for edits in [
        [
            ("/spec/selector/app", "none".into()),
            ("/spec/allow/-", "everyone".into()),
        ],
        [
            ("/spec/selector", Value::Null),
            ("/spec/allow", Value::Null),
        ],
        [
            ("/spec/oci", Value::Null),
            ("/spec/git", json!({"url": "b"})),
        ],
    ] {
        fixture.edit_member_object(&gadget, &edits);
        fixture.wait_for_field(&gadget, "/spec", expected.clone());
    }

    // The API server omits all of these empty values from the stored object.
    let deployment = fixture.build_deployment("dropped", "", "");
    let container =
        json!({"name": "app", "env": [], "args": [], "ports": [], "resources": {"limits": {}}});
    let pod =
        json!({"containers": [container], "nodeSelector": {}, "tolerations": [], "volumes": []});
    fixture.store_override(
        &deployment,
        json!({"spec": {"template": {"metadata": {"annotations": {}}, "spec": pod}}}),
    );
    assert!(
        fixture.propagate_object(&deployment)["metadata"]["managedFields"]
            .to_string()
            .contains("f:nodeSelector")
    );
}

#[test]
fn apply_retains_values_from_member_controllers_and_admission() {
    let fixture = MemberWriteFixture::new();
    check_autoscaled_replicas(&fixture);
    check_pod_admission(&fixture);
    check_pull_secrets(&fixture);
    check_placeholders(&fixture);
    fixture.assert_no_writes_after_restart();
}

fn check_autoscaled_replicas(fixture: &MemberWriteFixture) {
    let mut deployment = fixture.build_deployment("scaled", "", "");
    deployment["spec"]["replicas"] = 0.into();
    fixture.propagate_object(&deployment);
    let spec = "spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: scaled}, maxReplicas: 9}";
    fixture.member.apply_objects(fixture.build_object(
        "autoscaling/v2/HorizontalPodAutoscaler",
        "scaled",
        spec,
    ));
    // The autoscaler is disabled at 0 replicas, so the hub sets only the first replica count.
    for (revision, replicas) in [("1", 5), ("2", 2), ("3", 2)] {
        deployment["spec"]["replicas"] = replicas.into();
        fixture.store_template(&deployment);
        assert_eq!(
            fixture.relabel_template(&deployment, revision)["spec"]["replicas"],
            5
        );
    }
    fixture
        .member
        .delete_object("HorizontalPodAutoscaler", &fixture.namespace, "scaled");
    assert_eq!(
        fixture.relabel_template(&deployment, "4")["spec"]["replicas"],
        2
    );
}

fn check_pod_admission(fixture: &MemberWriteFixture) {
    let scheduling = "scheduling: {tolerations: [{key: sandbox, operator: Exists}], nodeSelector: {sandbox: 'yes'}}";
    fixture.member.apply_objects(vec![
        fixture.build_object(
            "node.k8s.io/v1/RuntimeClass",
            "sandbox",
            &format!("handler: sandbox, {scheduling}"),
        ),
        fixture.build_object("v1/ServiceAccount", "default", ""),
    ]);
    let build_pod = |tag: u32| {
        let spec = format!(
            "spec: {{runtimeClassName: sandbox, tolerations: [{{key: dedicated, operator: Exists}}], \
             nodeSelector: {{disk: ssd}}, containers: [{{name: app, image: 'web:{tag}'}}]}}"
        );
        fixture.build_object("v1/Pod", "single", &spec)
    };
    let pod = build_pod(1);
    let original = fixture.propagate_object(&pod);
    assert_eq!(
        original["spec"]["nodeSelector"],
        json!({"disk": "ssd", "sandbox": "yes"})
    );
    fixture.store_template(&build_pod(2));
    let member_object = fixture.wait_for_field(&pod, "/spec/containers/0/image", "web:2".into());
    assert_eq!(
        member_object["spec"]["tolerations"],
        original["spec"]["tolerations"]
    );
    fixture.edit_member_object(
        &pod,
        &[(
            "/spec/tolerations/-",
            json!({"key": "later", "operator": "Exists"}),
        )],
    );
    fixture.store_template(&build_pod(3));
    assert_eq!(
        fixture
            .wait_for_field(&pod, "/spec/containers/0/image", "web:3".into())
            .get_metadata_field("uid"),
        original.get_metadata_field("uid")
    );
}

fn check_pull_secrets(fixture: &MemberWriteFixture) {
    let build_account = |fields| fixture.build_object("v1/ServiceAccount", "robot", fields);
    let account = build_account("imagePullSecrets: [{name: first}]");
    fixture.propagate_object(&account);
    fixture.edit_member_object(
        &account,
        &[("/imagePullSecrets/-", json!({"name": "injected"}))],
    );
    assert_stays_true("both pull secrets are retained", || {
        list_names(&fixture.get_member_object(&account)["imagePullSecrets"])
            == ["first", "injected"]
    });
    fixture.edit_member_object(&account, &[("/imagePullSecrets/0", Value::Null)]);
    fixture.wait_for_field(
        &account,
        "/imagePullSecrets",
        json!([{"name": "first"}, {"name": "injected"}]),
    );
    fixture.store_template(&build_account("imagePullSecrets: [{name: second}]"));
    fixture.wait_for_field(
        &account,
        "/imagePullSecrets",
        json!([{"name": "second"}, {"name": "injected"}]),
    );
    fixture.store_template(&build_account(""));
    fixture.wait_for_field(&account, "/imagePullSecrets", json!([{"name": "injected"}]));
    assert_eq!(
        list_names(&fixture.relabel_template(&account, "1")["imagePullSecrets"]),
        ["injected"]
    );
}

fn check_placeholders(fixture: &MemberWriteFixture) {
    // The webhook has no rules, so the API server never calls it.
    let webhooks = "webhooks: [{name: check.example.com, admissionReviewVersions: [v1], sideEffects: None, \
                    clientConfig: {caBundle: Cg==, url: 'https://127.0.0.1:1/'}}]";
    let webhook = fixture.build_object(
        "admissionregistration.k8s.io/v1/ValidatingWebhookConfiguration",
        "check",
        webhooks,
    );
    let secret = fixture.build_object(
        "v1/Secret",
        "certificate",
        "data: {tls.crt: '', user: YQ==}",
    );
    let injected = json!("aW5qZWN0ZWQ=");
    for (object, pointer) in [
        (&webhook, "/webhooks/0/clientConfig/caBundle"),
        (&secret, "/data/tls.crt"),
    ] {
        fixture.propagate_object(object);
        fixture.edit_member_object(object, &[(pointer, injected.clone())]);
        assert_eq!(
            fixture.relabel_template(object, "1").pointer(pointer),
            Some(&injected)
        );
    }
    fixture.edit_member_object(&secret, &[("/data/user", injected.clone())]);
    fixture.wait_for_field(
        &secret,
        "/data",
        json!({"tls.crt": injected, "user": "YQ=="}),
    );
}

#[test]
fn rejected_write_redacts_secrets_and_recreates_only_for_immutable_field() {
    let fixture = MemberWriteFixture::new();
    check_recreation(&fixture);
    check_secret_messages(&fixture);
}

fn allow_recreation(mut object: Value) -> Value {
    object["metadata"]["annotations"] = json!({"pennant.dev/recreate": "true"});
    object
}

fn check_recreation(fixture: &MemberWriteFixture) {
    fixture
        .member
        .apply_objects(fixture.build_object("v1/ServiceAccount", "default", ""));
    fixture.define_custom_kind(
        "{type: object, properties: {zone: {type: string, x-kubernetes-validations: [{rule: self == oldSelf, message: fixed}]}}}",
    );
    // This policy enforces immutability with a custom message, and denies every update of an
    // object that has the key `frozen`.
    let frozen = fixture.build_object("v1/ConfigMap", "frozen", "data: {zone: a, frozen: 'yes'}");
    fixture.propagate_object(&allow_recreation(frozen.clone()));
    let expression = "object == null || oldObject == null || !has(oldObject.data) || !('zone' in oldObject.data) || \
                      (object.data.zone == oldObject.data.zone && !('frozen' in oldObject.data))";
    let probe = ApiRequest::merge_patch(
        fixture
            .member
            .build_object_path("ConfigMap", &fixture.namespace, "frozen"),
        &json!({}),
    );
    fixture.enforce_policy("configmaps", expression, "'open a ticket'", probe);

    let load_balancer =
        "spec: {type: LoadBalancer, loadBalancerClass: a, ports: [{port: 80, nodePort: 30081}]}";
    for (type_name, name, fields, pointer) in [
        (
            "storage.k8s.io/v1/StorageClass",
            "class",
            "provisioner: a.example/a, parameters: {tier: a}",
            "/parameters/tier",
        ),
        (
            "v1/Pod",
            "pod",
            "spec: {hostname: a, containers: [{name: app, image: web}]}",
            "/spec/hostname",
        ),
        (
            "v1/Service",
            "balancer",
            load_balancer,
            "/spec/loadBalancerClass",
        ),
        (
            "writes.example/v1/Gadget",
            "gadget",
            "spec: {zone: a}",
            "/spec/zone",
        ),
        ("v1/ConfigMap", "zoned", "data: {zone: a}", "/data/zone"),
    ] {
        let object = allow_recreation(fixture.build_object(type_name, name, fields));
        let original = fixture.propagate_object(&object);
        fixture.store_override(
            &object,
            pointer[1..]
                .rsplit('/')
                .fold(json!("b"), |value, name| json!({name: value})),
        );
        assert_ne!(
            fixture
                .wait_for_field(&object, pointer, "b".into())
                .get_metadata_field("uid"),
            original.get_metadata_field("uid")
        );
    }

    let uid = fixture
        .get_member_object(&frozen)
        .get_metadata_field("uid")
        .to_owned();
    fixture.store_override(&frozen, json!({"data": {"zone": "b"}}));
    assert!(
        fixture
            .wait_for_state(&frozen, "Failed")
            .contains("open a ticket")
    );
    assert_eq!(
        fixture.get_member_object(&frozen).get_metadata_field("uid"),
        uid
    );

    let service = fixture.build_object("v1/Service", "headless", "spec: {ports: [{port: 80}]}");
    fixture.store_override(&service, json!({"spec": {"clusterIP": "None"}}));
    assert_eq!(
        fixture.propagate_object(&service)["spec"]["clusterIP"],
        "None"
    );
    fixture.store_override(
        &service,
        json!({"metadata": {"labels": {"headless": "no"}}}),
    );
    let message = fixture.wait_for_state(&service, "Failed");
    assert!(
        message.contains("pennant.dev/recreate") && message.contains("spec.clusterIP"),
        "{message}"
    );
    fixture.store_template(&allow_recreation(service));
    fixture
        .member
        .wait_for_object("Service", &fixture.namespace, "headless", |member_object| {
            member_object["spec"]["clusterIP"] != "None"
        });
}

fn check_secret_messages(fixture: &MemberWriteFixture) {
    let marker = BASE64_STANDARD.encode("marker-0451");
    let build_secret = |name: &str, value: &str| {
        fixture.build_object("v1/Secret", name, &format!("data: {{url: '{value}'}}"))
    };
    let [created, updated, deleted, released] =
        ["created", "updated", "deleted", "released"].map(|name| build_secret(name, &marker));
    for secret in [&updated, &deleted, &released] {
        fixture.propagate_object(secret);
    }
    fixture.hub.patch_object(
        "PropagationPolicy",
        &fixture.namespace,
        "released",
        json!({"spec": {"preserveResourcesOnDeletion": true}}),
    );
    let probe = ApiRequest::create(
        fixture
            .member
            .wait_for_resource("Secret")
            .build_collection_path(&fixture.namespace),
        &created,
    );
    fixture.enforce_policy(
        "secrets",
        "false",
        "'url ' + (oldObject == null ? object : oldObject).data.url",
        probe,
    );

    fixture.store_template(&created);
    fixture.store_template(&build_secret("updated", "bmV4dA=="));
    fixture
        .hub
        .delete_object("Secret", &fixture.namespace, "deleted");
    fixture
        .hub
        .delete_object("Secret", &fixture.namespace, "released");
    for secret in [&created, &updated, &deleted, &released] {
        let message = wait_until("the denial is reported", || {
            let binding = block_on(fixture.hub.client.get_binding(&secret.to_key())).unwrap()?;
            binding
                .status
                .get_by_cluster("eu")
                .map(|group| group.message.clone())
                .filter(|text| text.contains("ValidatingAdmissionPolicy"))
        });
        assert!(
            message.contains("status 422") && !message.contains(&marker),
            "{message}"
        );
    }
    wait_until("an Event reports the denial", || {
        json!(fixture.hub.list_objects("Event", &fixture.namespace))
            .to_string()
            .contains("status 422")
    });
    let stored = json!(["ResourceBinding", "Event"].map(|kind| fixture.hub.list_objects(kind, "")));
    assert!(!format!("{stored} {}", fixture.hub.read_log()).contains(&marker));
}

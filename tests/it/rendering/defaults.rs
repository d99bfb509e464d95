//! A stored template renders like its original manifest, regardless of the client that stored it.

use pennant::runtime::client::ApiRequest;

use super::*;
use crate::harness::get_eu_member;

const KUBECTL_WRITE_COMMANDS: [&[&str]; 3] = [&["apply", "--server-side"], &["apply"], &["create"]];

/// Stores `manifests` with kubectl `arguments`, and returns the stored objects.
fn store_manifests(arguments: &[&str], manifests: &[Value]) -> Vec<Value> {
    HUB.run_kubectl(&[arguments, &["-f", &write_manifests(manifests)]].concat())
        .expect_success();
    manifests
        .iter()
        .map(|manifest| {
            HUB.get_object(manifest.kind(), manifest.namespace(), manifest.name())
                .unwrap()
        })
        .collect()
}

fn build_workload(kind: &str, spec: &str, pod: &str, container: &str) -> (String, String) {
    let pod = format!("containers: [{{name: app, image: 'web:1', {container}}}], {pod}");
    let template = format!("template: {{metadata: {{labels: {{app: web}}}}, spec: {{{pod}}}}}");
    let selector = if kind.starts_with("apps/") {
        "selector: {matchLabels: {app: web}},"
    } else {
        ""
    };
    (
        kind.to_owned(),
        format!("spec: {{{selector} {template}, {spec}}}"),
    )
}

/// Each case has a template's kind and fields, and overriders that change the source of a default.
fn list_cases() -> Vec<((String, String), String)> {
    let deployment = |pod, container| build_workload("apps/v1/Deployment", "", pod, container);
    let job = || build_workload("batch/v1/Job", "", "restartPolicy: Never", "");
    let build_case = |kind: &str, fields: &str| (kind.to_owned(), fields.to_owned());
    let patch = |operator: &str, path: &str, value: &str| {
        format!("plaintext: [{{operator: {operator}, path: {path}, value: {value}}}]")
    };
    let merge = |spec: &str| format!("merge: {{spec: {{{spec}}}}}");
    let merge_pod = |pod: &str| merge(&format!("template: {{spec: {{{pod}}}}}"));
    let limits = "resources: {limits: {cpu: '2', memory: 1Gi}}";
    vec![
        (
            deployment("serviceAccountName: admin", ""),
            merge_pod("serviceAccountName: null"),
        ),
        (
            deployment("serviceAccountName: admin", ""),
            merge_pod("serviceAccountName: guest"),
        ),
        (
            deployment("serviceAccount: admin", ""),
            merge_pod("serviceAccount: guest"),
        ),
        (deployment("", ""), merge("strategy: {type: Recreate}")),
        (
            deployment("", ""),
            merge_pod("containers: [{name: app, image: 'web:latest'}]"),
        ),
        (
            deployment("", ""),
            merge_pod("containers: [{name: app, image: web, imagePullPolicy: IfNotPresent}]"),
        ),
        (
            deployment("volumes: [{name: data}]", ""),
            merge_pod("volumes: [{name: data, hostPath: {path: /data}}]"),
        ),
        (
            build_workload("apps/v1/DaemonSet", "", "", ""),
            merge("updateStrategy: {type: OnDelete}"),
        ),
        (
            build_workload("apps/v1/StatefulSet", "", "", ""),
            merge("updateStrategy: {type: OnDelete}"),
        ),
        (
            build_workload("v1/ReplicationController", "", "", ""),
            merge("template: {metadata: {labels: {app: eu}}}"),
        ),
        (
            job(),
            merge(
                "podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [3]}}]}",
            ),
        ),
        (
            build_case(
                "v1/Pod",
                &format!("spec: {{containers: [{{name: app, image: 'web:1', {limits}}}]}}"),
            ),
            patch("replace", "/spec/containers/0/resources/limits/cpu", "'1'"),
        ),
        (
            build_case(
                "v1/Pod",
                "spec: {hostNetwork: true, containers: [{name: a, image: a, ports: [{containerPort: 80}]}]}",
            ),
            patch("replace", "/spec/containers/0/ports/0/containerPort", "81"),
        ),
        (
            build_case("v1/Service", "spec: {ports: [{port: 80}]}"),
            patch("replace", "/spec/ports/0/port", "81"),
        ),
        (
            build_case(
                "v1/Service",
                "spec: {sessionAffinity: ClientIP, ports: [{port: 80}]}",
            ),
            merge("sessionAffinity: None"),
        ),
        (
            build_case(
                "v1/LimitRange",
                "spec: {limits: [{type: Container, max: {cpu: '2'}}]}",
            ),
            patch("replace", "/spec/limits/0/max/cpu", "'1'"),
        ),
        (
            build_case(
                "networking.k8s.io/v1/NetworkPolicy",
                "spec: {podSelector: {}}",
            ),
            merge("egress: [{ports: [{port: 53}]}]"),
        ),
        (
            build_case(
                "rbac.authorization.k8s.io/v1/RoleBinding",
                "roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: r}, subjects: [{kind: User, name: a}]",
            ),
            patch("replace", "/subjects/0/kind", "ServiceAccount"),
        ),
    ]
}

fn render_template_with_overriders(template: &Value, overriders: &str) -> Value {
    OfflinePlanner::new(template, "")
        .insert_object(build_override_policy(
            template,
            &format!("overriders: {{{overriders}}}"),
        ))
        .render_manifest()
}

/// The object that eu would store for `manifest`, without server-generated values.
fn create_object_as_dry_run(manifest: &Value) -> Value {
    let collection = get_eu_member()
        .wait_for_resource(manifest.kind())
        .build_collection_path(manifest.namespace());
    let created = get_eu_member()
        .send_request(ApiRequest::create(collection, manifest).with_param("dryRun", "All"));
    let created = created.unwrap_or_else(|error| panic!("{error}: {manifest}"));
    let mut sanitized = created.clone();
    pennant::propagation::interpreter::sanitize_manifest(&mut sanitized, &created);
    sanitized["metadata"].take();
    if manifest.kind() == "Pod" {
        // The volume for the service account's token has a random name.
        sanitized["spec"]["volumes"].take();
        sanitized["spec"]["containers"][0]["volumeMounts"].take();
    }
    sanitized
}

#[test]
fn override_renders_equally_from_stored_template_and_manifest() {
    let cases = list_cases();
    for arguments in KUBECTL_WRITE_COMMANDS {
        let namespace = HUB.create_namespace("defaults");
        get_eu_member().wait_for_object("Namespace", "", &namespace, |_| true);
        get_eu_member().apply_objects(build_object("v1/ServiceAccount", &namespace, "default", ""));
        let build = |(index, ((kind, fields), _)): (usize, &((String, String), String))| {
            build_object(kind, &namespace, &format!("case-{index}"), fields)
        };
        let manifests: Vec<_> = cases.iter().enumerate().map(build).collect();
        let stored = store_manifests(arguments, &manifests);
        for ((manifest, stored), (_, overriders)) in manifests.iter().zip(&stored).zip(&cases) {
            let [expected, actual] = [manifest, stored].map(|template| {
                create_object_as_dry_run(&render_template_with_overriders(template, overriders))
            });
            assert_eq!(actual, expected, "kubectl {arguments:?}, {overriders}");
        }
    }
}

#[test]
fn render_retains_explicit_value_equal_to_default() {
    let (kind, fields) = build_workload(
        "apps/v1/Deployment",
        "",
        "",
        "imagePullPolicy: IfNotPresent",
    );
    for arguments in &KUBECTL_WRITE_COMMANDS[..2] {
        let stored = store_manifests(
            arguments,
            &[build_object(
                &kind,
                &HUB.create_namespace("stated"),
                "web",
                &fields,
            )],
        );
        let rendered = render_template_with_overriders(
            &stored[0],
            "imageOverrider: [{component: Tag, operator: replace, value: latest}]",
        );
        let container = &rendered["spec"]["template"]["spec"]["containers"][0];
        assert_eq!(
            (&container["image"], &container["imagePullPolicy"]),
            (&json!("web:latest"), &json!("IfNotPresent"))
        );
    }
    // After a create, `Egress` may be explicit, in which case it denies all egress traffic.
    let spec =
        "spec: {podSelector: {}, policyTypes: [Ingress, Egress], egress: [{ports: [{port: 53}]}]}";
    let policy = build_object(
        "networking.k8s.io/v1/NetworkPolicy",
        &HUB.create_namespace("stated"),
        "web",
        spec,
    );
    let rendered = render_template_with_overriders(
        &store_manifests(&["create"], &[policy])[0],
        "merge: {spec: {egress: null}}",
    );
    assert_eq!(
        rendered["spec"]["policyTypes"],
        json!(["Ingress", "Egress"])
    );
}

#[test]
fn render_omits_default_unsupported_by_member_version() {
    let (kind, fields) = build_workload("batch/v1/Job", "", "restartPolicy: Never", "");
    let job = HUB.apply_objects(build_object(
        &kind,
        &HUB.create_namespace("versions"),
        "batch",
        &fields,
    ));
    let mut planner = OfflinePlanner::new(&job, "");
    planner.insert_object(build_cluster(
        "eu",
        "status: {kubernetesVersion: v1.27.9-eks}",
    ));
    planner.insert_object(build_cluster("us", "status: {kubernetesVersion: v1.28.0}"));
    assert_eq!(
        planner.describe_spec_fields(&["podReplacementPolicy"]),
        r#"eu=null us="TerminatingOrFailed""#
    );
}

fn build_schema(properties: &str) -> String {
    format!(
        "schema: {{openAPIV3Schema: {{type: object, properties: {{spec: {{type: object, properties: {{{properties}}}}}}}}}}}"
    )
}

#[test]
fn render_omits_crd_defaults_for_member_with_older_crd() {
    let build_routes = |fields: &str| {
        format!(
            "routes: {{type: array, items: {{type: object, properties: {{host: {{type: string}}, {fields}}}}}}}"
        )
    };
    let older = format!("tier: {{type: string, default: old}}, {}", build_routes(""));
    let newer = format!(
        "tier: {{type: string, default: new}}, mode: {{type: string, default: standard}}, {}, \
         retry: {{type: object, default: {{}}, properties: {{limit: {{type: integer, default: 3}}}}}}",
        build_routes("weight: {type: integer, default: 1}")
    );
    get_eu_member().apply_objects(build_crd("skew.example", &build_schema(&older)));
    let crd = HUB.apply_objects(build_crd("skew.example", &build_schema(&newer)));
    let namespace = HUB.create_namespace("skew");
    let kind = "Widget.skew.example";
    HUB.wait_for_resource(kind);
    let store_widget = |arguments: &[&str], name: &str, spec: &str| {
        let widget = build_object(
            "skew.example/v1/Widget",
            &namespace,
            name,
            &format!("spec: {{{spec}}}"),
        );
        HUB.apply_objects(build_propagation_policy(
            &widget,
            "clusterAffinity: {clusterNames: [eu]}",
        ));
        HUB.run_kubectl(&[arguments, &["-f", &write_manifests([&widget])]].concat())
            .expect_success();
        get_eu_member().wait_for_object(kind, &namespace, name, |_| true)["spec"].take()
    };
    for (index, arguments) in KUBECTL_WRITE_COMMANDS.into_iter().enumerate() {
        let spec = store_widget(
            arguments,
            &format!("omitted-{index}"),
            "routes: [{host: a}]",
        );
        assert_eq!(
            spec,
            json!({"tier": "old", "routes": [{"host": "a"}]}),
            "{arguments:?}"
        );
    }
    for (index, arguments) in KUBECTL_WRITE_COMMANDS[..2].iter().enumerate() {
        assert_eq!(
            store_widget(arguments, &format!("stated-{index}"), "tier: new"),
            json!({"tier": "new"})
        );
    }
    // A live preview computes the same manifests as the hub.
    HUB.run_pennant(&[
        "wait",
        "--for",
        "applied",
        "--timeout",
        "90s",
        "-n",
        &namespace,
    ])
    .expect_success();

    // A manifest with the defaults is retained while the members are known to have accepted it.
    let mut planner =
        OfflinePlanner::new(&HUB.get_object(kind, &namespace, "omitted-0").unwrap(), "");
    let revision = planner.plan_template().compute_revision();
    planner.insert_object(crd);
    for (state, expected) in [("Applied", json!("standard")), ("Failed", Value::Null)] {
        let clusters =
            json!([{"names": ["eu"], "state": "Applied"}, {"names": ["us"], "state": state}]);
        planner.get_binding()["status"] = json!({"revision": revision, "clusters": clusters});
        assert_eq!(
            planner.render_manifest()["spec"]["mode"],
            expected,
            "{state}"
        );
    }
}

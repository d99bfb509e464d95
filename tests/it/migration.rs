//! Tests `pennant migrate` with Karmada's objects on real API servers.

mod karmada;

use pennant::api::cluster::Cluster;
use pennant::api::labels::{HASH, HUB};
use pennant::api::object::ObjectExt;
use pennant::runtime::client::ApiRequest;
use serde_json::{Value, json};

use self::karmada::{MockKarmada, build_crd};
use crate::fleet_commands::docs_examples::parse_documented_arguments;
use crate::harness::{
    CommandRunner, TestHub, TestServer, build_pennant_command, create_temp_directory,
    get_eu_member, get_us_member, wait_until,
};
use crate::preview::assert_contains_all;

/// A stopped agent, with the flags and the Secret that `karmadactl register` gives it.
const KARMADA_AGENT: &str = "
{apiVersion: v1, kind: Namespace, metadata: {name: karmada-system}}
---
{apiVersion: v1, kind: Secret, metadata: {name: karmada-kubeconfig, namespace: karmada-system}, data: {karmada-kubeconfig: e30=}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: karmada-agent, namespace: karmada-system}
spec:
  replicas: 0
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      containers:
        - name: agent
          image: example
          command: [/bin/karmada-agent, --karmada-kubeconfig=/etc/kubeconfig/karmada-kubeconfig, --cluster-name=us]
          volumeMounts: [{name: kubeconfig, mountPath: /etc/kubeconfig}]
      volumes: [{name: kubeconfig, secret: {secretName: karmada-kubeconfig}}]
";
const POD_SPEC_PREFIX: &str = "{containers: [{name: app, image: 'r.example/app:1', \
                               envFrom: [{configMapRef: {name: settings}}]}]";
const HUB_FLAGS: [&str; 3] = [
    "--leader-elect=false",
    "--cluster-status-update-frequency=500ms",
    "--cluster-failure-threshold=3s",
];
const MIGRATED_OBJECTS: [(&str, &str); 5] = [
    ("Deployment", "web"),
    ("ConfigMap", "settings"),
    ("Service", "web"),
    ("Job", "setup"),
    ("Dial", "one"),
];

/// Deploys an application as Karmada would, and returns its namespace. The replica split and the
/// claiming policy differ from those that Pennant would compute.
fn deploy_karmada_application(karmada: &MockKarmada) -> String {
    let namespace = karmada.create_namespace("moved");
    let apply_object = |api_version: &str, kind: &str, name: &str, fields: &str| {
        karmada.apply_objects(format!(
            "{{apiVersion: {api_version}, kind: {kind}, \
             metadata: {{name: {name}, namespace: {namespace}, labels: {{app: shop}}}}, {fields}}}"
        ))
    };
    let apply_policy = |kind: &str, name: &str, spec: &str| {
        apply_object(
            "policy.karmada.io/v1alpha1",
            kind,
            name,
            &format!("spec: {{{spec}}}"),
        )
    };
    let crd = build_crd("dials.migration.example", "v1", "Dial", "Namespaced");
    for server in [karmada, get_eu_member(), get_us_member()] {
        server.apply_objects(&crd);
    }

    let deployment_selector = "resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}]";
    let divided =
        "replicaScheduling: {replicaSchedulingType: Divided, replicaDivisionPreference: Weighted}";
    apply_policy(
        "PropagationPolicy",
        "old",
        &format!(
            "{deployment_selector}, propagateDeps: true, schedulerName: default-scheduler, placement: {{{divided}}}"
        ),
    );
    apply_policy(
        "PropagationPolicy",
        "better",
        &format!(
            "{deployment_selector}, priority: 9, placement: {{clusterAffinity: {{clusterNames: [eu]}}}}"
        ),
    );
    let other_selectors = "[{apiVersion: v1, kind: Service}, {apiVersion: batch/v1, kind: Job}, {apiVersion: migration.example/v1, kind: Dial}]";
    apply_policy(
        "PropagationPolicy",
        "rest",
        &format!("resourceSelectors: {other_selectors}, placement: {{}}"),
    );
    let image_overrider =
        "imageOverrider: [{component: Registry, operator: replace, value: m.example}]";
    apply_policy(
        "OverridePolicy",
        "eu",
        &format!(
            "{deployment_selector}, overrideRules: [{{targetCluster: {{clusterNames: [eu]}}, overriders: {{{image_overrider}}}}}]"
        ),
    );

    let pod_fields = format!(
        "selector: {{matchLabels: {{app: web}}}}, template: {{metadata: {{labels: {{app: web}}}}, spec: {POD_SPEC_PREFIX}}}}}"
    );
    let web = apply_object(
        "apps/v1",
        "Deployment",
        "web",
        &format!("spec: {{replicas: 5, {pod_fields}}}"),
    );
    let replica_assignments = json!([{"name": "eu", "replicas": 1}, {"name": "us", "replicas": 4}]);
    let web = karmada.bind_template(
        &web,
        "old",
        json!({"replicas": 5, "clusters": replica_assignments}),
    );
    let duplicated_binding = json!({
        "replicas": 1,
        "clusters": [{"name": "eu", "replicas": 1}, {"name": "us", "replicas": 1}],
    });
    let other_templates = [
        apply_object("v1", "Service", "web", "spec: {ports: [{port: 80}]}"),
        apply_object(
            "batch/v1",
            "Job",
            "setup",
            &format!("spec: {{template: {{spec: {POD_SPEC_PREFIX}, restartPolicy: Never}}}}}}"),
        ),
        apply_object("migration.example/v1", "Dial", "one", "spec: {size: 1}"),
    ];
    let other_templates = other_templates
        .map(|template| karmada.bind_template(&template, "rest", duplicated_binding.clone()));
    let settings = apply_object("v1", "ConfigMap", "settings", "data: {a: '1', b: '2'}");
    let dependency = format!(
        "spec: {{resource: {{apiVersion: v1, kind: ConfigMap, name: settings, namespace: {namespace}}}}}"
    );
    apply_object(
        "work.karmada.io/v1alpha2",
        "ResourceBinding",
        "settings-configmap",
        &dependency,
    );
    for member in [get_eu_member(), get_us_member()] {
        karmada.propagate_template(
            &karmada.get_object("Namespace", "", &namespace).unwrap(),
            member,
            |_| {},
        );
        for template in &other_templates {
            karmada.propagate_template(template, member, |_| {});
        }
    }
    karmada.propagate_template(&web, get_us_member(), |member_object| {
        member_object["spec"]["replicas"] = 4.into()
    });
    karmada.propagate_template(&web, get_eu_member(), |member_object| {
        member_object["spec"]["replicas"] = 1.into();
        member_object["spec"]["template"]["spec"]["containers"][0]["image"] =
            "m.example/app:1".into();
    });
    karmada.propagate_template(&settings, get_eu_member(), |_| {});
    // Simulates a stale override: Karmada does not render again after a cluster's labels change.
    karmada.propagate_template(&settings, get_us_member(), |member_object| {
        member_object["data"]["stale"] = "x".into()
    });
    namespace
}

/// Collects the UID and spec of each member object, which a migration must not change.
fn collect_uids_and_specs(namespace: &str) -> Vec<Value> {
    let member_objects = [get_eu_member(), get_us_member()]
        .into_iter()
        .flat_map(|member| {
            MIGRATED_OBJECTS.map(|(kind, name)| member.get_object(kind, namespace, name).unwrap())
        });
    member_objects
        .map(|member_object| {
            json!([
                member_object.get_metadata_field("uid"),
                member_object["spec"]
            ])
        })
        .collect()
}

#[test]
fn migrate_adopts_and_reverts_without_recreating_objects() {
    let karmada = MockKarmada::start_server();
    let hub = TestHub::start_with_gateway(TestServer::start_hub(), &HUB_FLAGS);
    let namespace = deploy_karmada_application(&karmada);
    let karmada_kubeconfig = karmada.get_kubeconfig_path();
    let run_migrate = |flags: &[&str]| {
        hub.run_pennant(&[&["migrate", "--from", &karmada_kubeconfig], flags].concat())
    };
    let initial_state = collect_uids_and_specs(&namespace);
    let take_over_flags = ["--take-over", "--accept-differences"];
    let directory = create_temp_directory("migration");
    std::fs::copy(&karmada_kubeconfig, directory.join("karmada.kubeconfig")).unwrap();
    std::fs::copy(hub.get_kubeconfig_path(), directory.join("hub.kubeconfig")).unwrap();
    let run_documented_command = |line| {
        build_pennant_command()
            .current_dir(&directory)
            .args(parse_documented_arguments("migration", line))
            .run_to_completion()
    };

    // The report does not require a hub.
    let push_report = run_documented_command("pennant migrate --from karmada.kubeconfig");
    let pull_spec = json!({"syncMode": "Pull", "secretRef": null, "apiEndpoint": null});
    karmada.patch_object(
        "Cluster",
        "",
        "us",
        json!({"metadata": {"labels": {"tier": "edge"}}, "spec": pull_spec}),
    );
    std::fs::copy(
        get_us_member().get_kubeconfig_path(),
        directory.join("us.kubeconfig"),
    )
    .unwrap();
    let report = run_documented_command(
        "pennant migrate --from karmada.kubeconfig --member-kubeconfig us=us.kubeconfig",
    );
    assert_eq!(report.stdout, push_report.stdout);
    let member_flag = format!(
        "--member-kubeconfig=us={}",
        get_us_member().get_kubeconfig_path()
    );
    assert_contains_all(
        &run_migrate(&["--take-over", &member_flag]).expect_failure(),
        &["the pull member us is not registered with the hub"],
    );
    hub.add_pull_member(get_us_member());
    get_us_member().apply_objects(KARMADA_AGENT);
    let read_agent_secret = || {
        let secret = get_us_member().get_object("Secret", "karmada-system", "karmada-kubeconfig");
        secret.unwrap()["data"].take()
    };
    assert_eq!(
        (report.exit_code, report.stdout.replace(&namespace, "shop")),
        (
            1,
            "update ConfigMap shop/settings on us: the rendered manifest differs from Karmada's\n  data:\n-   stale: x\n\n\
             1 to update, on 1 of 2 clusters.\n1 of 12 objects on 2 members would differ.\n"
                .into()
        )
    );
    assert_contains_all(
        &run_migrate(&["--take-over"]).expect_failure(),
        &["--accept-differences"],
    );
    assert_contains_all(
        &run_migrate(&["--give-back"]).expect_failure(),
        &["has no migration from this Karmada to revert"],
    );
    assert_contains_all(
        &karmada
            .run_pennant(&["migrate", "--from", &karmada_kubeconfig, "--take-over"])
            .expect_failure(),
        &["requires a separate API server"],
    );
    assert_contains_all(
        &hub.run_pennant(&["migrate", "--from", &hub.get_kubeconfig_path()])
            .expect_failure(),
        &["is not Karmada:"],
    );

    karmada.apply_objects(format!(
        "{{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {{name: edge}}, spec: {{syncMode: Pull}}}}\n---\n\
         {{apiVersion: autoscaling.karmada.io/v1alpha1, kind: FederatedHPA, metadata: {{name: web, namespace: {namespace}}}, \
         spec: {{scaleTargetRef: {{apiVersion: apps/v1, kind: Deployment, name: web}}, minReplicas: 5, maxReplicas: 5}}}}\n---\n\
         {{apiVersion: networking.karmada.io/v1alpha1, kind: MultiClusterIngress, metadata: {{name: web, namespace: {namespace}}}}}"
    ));
    get_eu_member().patch_object(
        "Deployment",
        &namespace,
        "web",
        json!({"spec": {"template": {"spec": {"terminationGracePeriodSeconds": 1}}}}),
    );
    let rejected = run_migrate(&take_over_flags);
    let drift_message =
        "web on eu: the live object differs from the rendered manifest, and its pods restart";
    assert_contains_all(
        &rejected.stdout,
        &[
            "unsupported: cannot connect to Cluster edge: it is a pull member",
            "not migrated: MultiClusterIngress",
            drift_message,
        ],
    );
    assert_contains_all(&rejected.expect_failure(), &["nothing was changed"]);
    karmada.delete_object("Cluster", "", "edge");

    let renew_time = jiff::Timestamp::now().strftime("%FT%T.000000Z").to_string();
    karmada.apply_objects(json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": "karmada-controller-manager", "namespace": "karmada-system"},
        "spec": {"holderIdentity": "a", "leaseDurationSeconds": 3600, "renewTime": renew_time},
    }));
    assert_contains_all(
        &run_migrate(&take_over_flags).expect_failure(),
        &["still holds its Lease"],
    );
    karmada.delete_object("Lease", "karmada-system", "karmada-controller-manager");
    karmada.apply_objects(json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": "us", "namespace": "karmada-cluster"},
        "spec": {"holderIdentity": "us", "leaseDurationSeconds": 3600, "renewTime": renew_time},
    }));
    assert_contains_all(
        &run_migrate(&take_over_flags).expect_failure(),
        &["the karmada-agent of us still renews its Lease"],
    );
    karmada.delete_object("Lease", "karmada-cluster", "us");

    hub.apply_objects(format!(
        "{{apiVersion: v1, kind: Namespace, metadata: {{name: {namespace}}}}}"
    ));
    hub.apply_objects(format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: settings, namespace: {namespace}}}}}"
    ));
    assert_contains_all(
        &run_migrate(&take_over_flags).expect_failure(),
        &["the hub already has ConfigMap", "with different content"],
    );
    hub.delete_object("ConfigMap", &namespace, "settings");
    assert!(
        karmada.has_token("eu")
            && get_eu_member()
                .get_object("Deployment", &namespace, "web")
                .unwrap()
                .get_label(HUB)
                .is_none()
    );

    // Without a controller, the migration stops after it removes Karmada's tokens.
    hub.kill_controller();
    assert_contains_all(
        &run_migrate(&[&take_over_flags[..], &["--timeout", "1s", &member_flag]].concat())
            .expect_failure(),
        &["repeat the command to resume"],
    );
    assert!(!karmada.has_token("eu") && hub.get_object("Deployment", &namespace, "web").is_none());
    hub.restart_controller_with_flags(&HUB_FLAGS);
    wait_until("the gateway reaches us", || {
        hub.run_pennant(&["get", "ns", "-C", "us"]).exit_code == 0
    });
    let deployment_events = get_us_member().record_watch_events("Deployment", &namespace);
    let resumed = run_documented_command(
        "pennant migrate --from karmada.kubeconfig --kubeconfig hub.kubeconfig --take-over",
    );
    assert!(!resumed.stderr.contains("warning"), "{resumed:?}");
    assert_contains_all(
        &resumed.expect_success(),
        &["Migrated 2 members to the hub."],
    );

    assert_eq!(collect_uids_and_specs(&namespace), initial_state);
    assert!(hub.get_object("FederatedHPA", &namespace, "web").is_some());
    let pull_cluster = hub.get_object("Cluster", "", "us").unwrap();
    assert_eq!(pull_cluster["metadata"]["labels"], json!({"tier": "edge"}));
    assert_eq!(pull_cluster["spec"]["syncMode"], "Pull");
    assert_eq!(
        read_agent_secret(),
        json!({"karmada-kubeconfig.taken-by-pennant": "e30="})
    );
    assert!(hub.get_object("Secret", "karmada-cluster", "us").is_none());
    assert!(
        deployment_events
            .get_applied_objects()
            .iter()
            .all(|web| web["spec"] == initial_state[MIGRATED_OBJECTS.len()][1])
    );
    assert_eq!(
        get_us_member()
            .get_object("ConfigMap", &namespace, "settings")
            .unwrap()["data"],
        json!({"a": "1", "b": "2"})
    );
    for (kind, name) in MIGRATED_OBJECTS {
        let member_object = get_us_member().get_object(kind, &namespace, name).unwrap();
        let labels_and_annotations = json!([
            member_object["metadata"]["labels"],
            member_object["metadata"]["annotations"]
        ])
        .to_string();
        assert!(
            member_object.get_annotation(HASH).is_some()
                && !labels_and_annotations.contains("karmada.io"),
            "{labels_and_annotations}"
        );
    }
    assert_eq!(
        hub.get_object("ResourceBinding", &namespace, "web-deployment")
            .unwrap()["spec"]["policy"]["name"],
        "old"
    );

    // The user's field manager can apply without a conflict, and removed fields are propagated.
    let edit = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "settings"},
        "data": {"a": "9"},
    });
    hub.send_request(ApiRequest::apply(
        hub.build_object_path("ConfigMap", &namespace, "settings") + "?fieldManager=test",
        edit.to_string(),
    ))
    .unwrap();
    assert_contains_all(
        &run_migrate(&["--take-over"]).expect_success(),
        &["is already complete"],
    );
    for member in [get_eu_member(), get_us_member()] {
        member.wait_for_object("ConfigMap", &namespace, "settings", |member_object| {
            member_object["data"] == json!({"a": "9"})
        });
    }

    let cluster_events = hub.record_watch_events("Cluster", "");
    let incomplete = run_documented_command(
        "pennant migrate --from karmada.kubeconfig --kubeconfig hub.kubeconfig --give-back",
    );
    assert_contains_all(
        &incomplete.expect_failure(),
        &["pass --member-kubeconfig us=FILE", "nothing was changed"],
    );
    let reverted = run_migrate(&["--give-back", &member_flag]);
    assert_contains_all(
        &reverted.expect_success(),
        &["Returned 2 members to Karmada"],
    );
    assert!(
        karmada.has_token("eu")
            && karmada.has_token("us")
            && hub.list_objects("Cluster", "").is_empty()
    );
    assert_eq!(read_agent_secret(), json!({"karmada-kubeconfig": "e30="}));
    // Both Clusters must be NotReady first, or the hub would move replicas to the remaining one.
    wait_until("both Cluster deletions are observed", || {
        cluster_events.get_deleted_objects().len() == 2
    });
    assert!(
        cluster_events
            .get_deleted_objects()
            .iter()
            .all(|cluster| Cluster::from_object(cluster).unwrap().get_readiness() == Some(false))
    );
    assert_eq!(collect_uids_and_specs(&namespace), initial_state);
    let members = [get_eu_member(), get_us_member()];
    for (member, (kind, name)) in members
        .iter()
        .flat_map(|member| MIGRATED_OBJECTS.map(|object| (member, object)))
    {
        let member_object = member.get_object(kind, &namespace, name).unwrap();
        assert_eq!(
            (
                member_object.get_label("karmada.io/managed"),
                member_object.get_label(HUB)
            ),
            (Some("true"), None)
        );
    }
    hub.add_pull_member(get_us_member());
    assert_contains_all(
        &run_migrate(&take_over_flags).expect_failure(),
        &["the hub must be unused"],
    );
}

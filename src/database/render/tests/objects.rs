use super::*;
use crate::database::render::replica_group_spec::ProbeStep;

const CUSTOM_PROBE: &str = "
    workloadType: Consensus
    rsmSpec:
      roles: [{name: leader, isLeader: true}, {name: follower, accessMode: Readonly}]
      memberUpdateStrategy: BestEffortParallel
      roleProbe: {customHandler: [{image: probe:1, command: [status, '|', head]}]}
      membershipReconfiguration:
        switchoverAction: {command: [lead]}
        memberJoinAction: {image: admin:1, command: [join]}
        promoteAction: {command: [promote]}";

/// A changed snapshot means that a Pennant upgrade restarts every such database. Accept a change
/// only if that is intended.
#[test]
fn pod_templates_match_snapshots() {
    let all_features = RenderFixture::new()
        .patch_component_definition(CUSTOM_PROBE)
        .patch_database(
            "/metadata",
            r#"annotations: {kubeblocks.io/extra-env: '{"B": "2", "A": "1", "EMPTY": ""}'}"#,
        )
        .patch_database("/spec", "tolerations: [{key: databases, operator: Exists}]")
        .patch_component(
            "
            tls: true
            issuer: {name: KubeBlocks}
            affinity: {podAntiAffinity: Required, topologyKeys: [zone], nodeLabels: {disk: \
             'ssd,nvme'}, tenancy: DedicatedNode}
            userResourceRefs:
              secretRefs: [{name: licence, mountPoint: /licence, asVolumeFrom: [server], secret: \
             {secretName: licence}}]",
        );
    let with_config_manager = RenderFixture::new()
        .patch_component_definition("workloadType: Stateful")
        .patch_database(
            "/metadata",
            "annotations: {pennant.dev/config-manager-image: tools:1}",
        )
        .patch_database("/spec", "availabilityPolicy: zone");
    let generated = GeneratedSecrets::from_seed("golden".into());
    for (name, fixture, workload) in [
        ("replication", RenderFixture::new(), "books-main"),
        ("consensus", all_features, "books-main"),
        (
            "stateful_with_config_manager",
            with_config_manager,
            "books-main",
        ),
        (
            "stateless",
            RenderFixture::new().with_proxy(),
            "books-front",
        ),
    ] {
        let objects = fixture.render_database_with_secrets(&generated);
        insta::assert_snapshot!(
            name,
            manifest::to_yaml(&objects.get("StatefulSet", workload)["spec"])
        );
    }
}

#[test]
fn render_produces_expected_objects() {
    let objects = RenderFixture::new()
        .patch_component("services: [{name: public, serviceType: LoadBalancer}]")
        .render_objects();
    let names: Vec<_> = objects
        .0
        .iter()
        .map(|object| format!("{} {}", object.kind(), object.name()))
        .collect();
    let expected = "Secret books-conn-credential, ConfigMap books-main-keys, Secret books-seed, \
                    ServiceAccount kb-books, Role kb-books, RoleBinding kb-books, ConfigMap \
                    books-main-env, ConfigMap books-main-rsm-env, ConfigMap books-main-config, \
                    Service books-main-headless, Service books-main, Service books-main-public, \
                    Service books-main-readonly, PodDisruptionBudget books-main, StatefulSet \
                    books-main";
    assert_eq!(names.join(", "), expected);

    let service = |name| &objects.get("Service", name)["spec"];
    assert_equals_yaml(
        &service("books-main-headless")["ports"],
        "[{name: sql, port: 5432, protocol: TCP, targetPort: sql}, {name: tcp-9000, port: 9000, \
         protocol: TCP, targetPort: 9000}]",
    );
    assert_eq!(service("books-main")["selector"][labels::ROLE], "primary");
    assert_eq!(
        service("books-main-public")["selector"],
        service("books-main")["selector"]
    );
    assert_eq!(
        service("books-main-public")["externalTrafficPolicy"],
        "Local"
    );
    assert_eq!(
        service("books-main-readonly")["selector"][labels::ACCESS_MODE],
        "Readonly"
    );
    let group = &objects.get("ConfigMap", "books-main-rsm-env")["data"];
    assert_eq!(
        (&group["KB_SERVER_1_HOSTNAME"], &group["KB_RSM_N"]),
        (&json!("books-main-1.books-main-headless"), &json!("2"))
    );
}

#[test]
fn pdb_and_update_strategy_depend_on_workload_type() {
    let budget = |fixture: RenderFixture| {
        fixture
            .render_objects()
            .get("PodDisruptionBudget", "books-main")["spec"]["minAvailable"]
            .clone()
    };
    assert_eq!(
        budget(RenderFixture::new().patch_component("replicas: 1")),
        0
    );
    assert_eq!(
        budget(RenderFixture::new().patch_component("replicas: 5")),
        1
    );
    assert_eq!(
        budget(
            RenderFixture::new()
                .patch_component_definition(CUSTOM_PROBE)
                .patch_component("replicas: 3")
        ),
        "51%"
    );
    assert_eq!(
        budget(RenderFixture::new().patch_component("noCreatePDB: true")),
        Value::Null
    );

    for (spec, management, strategy) in [
        (
            "{updateStrategy: BestEffortParallel}",
            "Parallel",
            "{type: RollingUpdate, rollingUpdate: {partition: 0, maxUnavailable: 49%}}",
        ),
        (
            "{updateStrategy: Parallel}",
            "Parallel",
            "{type: RollingUpdate}",
        ),
        (
            "{llPodManagementPolicy: OrderedReady, llUpdateStrategy: {type: OnDelete}}",
            "OrderedReady",
            "{type: OnDelete}",
        ),
    ] {
        let objects = RenderFixture::new()
            .patch_component_definition(&format!(
                "{{workloadType: Stateful, statefulSpec: {spec}}}"
            ))
            .render_objects();
        assert_eq!(
            objects.get_stateful_set()["spec"]["podManagementPolicy"],
            management
        );
        assert_equals_yaml(
            &objects.get_stateful_set()["spec"]["updateStrategy"],
            strategy,
        );
    }
}

#[test]
fn shorthand_creates_component_from_first_definition() {
    let shorthand = "{componentSpecs: null, replicas: 3, resources: {cpu: 0.5, memory: 2Gi}, \
                     storage: {size: 5Gi}}";
    let objects = RenderFixture::new()
        .patch_database("/spec", shorthand)
        .render_objects();
    let spec = &objects.get("StatefulSet", "books-server")["spec"];
    assert_eq!(spec["replicas"], 3);
    assert_equals_yaml(
        &spec["template"]["spec"]["containers"][0]["resources"],
        "limits: {cpu: 500m, memory: 2Gi}",
    );
    assert_equals_yaml(
        &spec["volumeClaimTemplates"][0]["spec"],
        "{accessModes: [ReadWriteOnce], resources: {requests: {storage: 5Gi}}}",
    );
}

#[test]
fn shorthand_annotates_only_vpc_service_as_internal() {
    let shorthand = "{componentSpecs: null, storage: {size: 5Gi}, network: \
                     {hostNetworkAccessible: true, publiclyAccessible: true}}";
    let objects = RenderFixture::new()
        .patch_database("/spec", shorthand)
        .render_objects();
    let kind = |name| {
        objects
            .get("Service", name)
            .get_annotation("networking.gke.io/load-balancer-type")
    };
    assert_eq!(
        (kind("books-server-vpc"), kind("books-server-public")),
        (Some("Internal"), None)
    );
    assert_eq!(
        objects.get("Service", "books-server-public")["spec"]["type"],
        "LoadBalancer"
    );
}

#[test]
fn component_references_resolve_to_env_variables() {
    let objects = RenderFixture::new().with_proxy().render_objects();
    let expected = "{HOST: books-main, PORT: '5432', PEERS: 'books-main-0:5432,books-main-1:5432'}";
    assert_equals_yaml(
        &objects.get("ConfigMap", "books-front-env")["data"],
        expected,
    );
    let proxy_only = RenderFixture::new()
        .patch_component("{componentDefRef: proxy, volumeClaimTemplates: null}");
    assert_line_prefixes(
        &proxy_only.collect_errors(),
        &["spec.componentSpecs[0]: requires a component with componentDefRef \"server\""],
    );
}

#[test]
fn group_spec_contains_roles_probes_and_actions() {
    let group = RenderFixture::new()
        .patch_component_definition(CUSTOM_PROBE)
        .render_objects()
        .decode_group_spec();
    let step = ProbeStep {
        container: "action-0".into(),
        script: "status | head".into(),
    };
    assert_eq!(
        group.probe.unwrap().handler,
        RoleProbeHandler::Custom(vec![step])
    );
    let images: Vec<_> = group
        .actions
        .iter()
        .map(|(kind, action)| (*kind, action.image.as_str()))
        .collect();
    let expected = [
        (ActionKind::Switchover, "busybox:latest"),
        (ActionKind::MemberJoin, "admin:1"),
        (ActionKind::Promote, "admin:1"),
    ];
    assert_eq!(images, expected);
    assert_eq!(
        (group.service_port, group.update_strategy),
        (5432, Some(UpdateStrategy::BestEffortParallel))
    );
    assert_eq!(
        RenderFixture::new()
            .render_objects()
            .decode_group_spec()
            .probe
            .unwrap()
            .handler,
        RoleProbeHandler::Postgres
    );
}

#[test]
fn pod_template_changes_only_with_static_parameters() {
    let before = RenderFixture::new().render_objects();
    let with_config = |text: &str| {
        RenderFixture::new()
            .patch_object("ConfigMap", "/data", &format!("server.conf: {text:?}"))
            .render_objects()
    };
    let reloaded = with_config("# a comment\ntimeout = 5\nshared_buffers = 256MB");
    assert_eq!(reloaded.get_pod_template(), before.get_pod_template());
    assert_ne!(
        reloaded.decode_group_spec().reloads[0].hash,
        before.decode_group_spec().reloads[0].hash
    );
    assert_ne!(
        with_config("timeout = 30\nshared_buffers = 1MB").get_pod_template(),
        before.get_pod_template()
    );
    assert_eq!(
        RenderFixture::new()
            .patch_component("replicas: 7")
            .render_objects()
            .get_pod_template(),
        before.get_pod_template()
    );
    assert_eq!(
        RenderFixture::new()
            .patch_component("resources: {limits: {memory: 1024Mi}}")
            .render_objects(),
        before
    );
}

#[test]
fn env_from_config_renders_parameters_as_variables() {
    let specs = "configSpecs: [{name: vars, volumeName: config, templateRef: ledger-config, \
                 constraintRef: ledger, asEnvFrom: [server]}]";
    let objects = RenderFixture::new()
        .patch_component_definition(specs)
        .render_objects();
    assert_equals_yaml(
        &objects.get("ConfigMap", "books-main-vars-envfrom")["data"],
        "{timeout: '30', shared_buffers: 256MB}",
    );
    assert_eq!(
        objects.get_pod_template()["spec"]["containers"][0]["envFrom"][1]["configMapRef"]["name"],
        "books-main-vars-envfrom"
    );
}

#[test]
fn render_rejects_duplicate_object_names() {
    let errors = RenderFixture::new()
        .patch_component("services: [{name: headless}]")
        .collect_errors();
    assert_line_prefixes(
        &errors,
        &[
            "spec.componentSpecs: multiple rendered objects have the key Service \
             shop/books-main-headless",
        ],
    );
}

#[test]
fn user_supplied_service_account_is_bound_and_not_rendered() {
    let fixture = RenderFixture::new().patch_component("serviceAccountName: app");
    assert!(
        fixture
            .render_objects()
            .get("ServiceAccount", "app")
            .is_object()
    );
    let fixture = fixture.with_object(
        "{apiVersion: v1, kind: ServiceAccount, metadata: {name: app, namespace: shop}}",
    );
    assert!(
        fixture
            .render_objects()
            .get("ServiceAccount", "app")
            .is_null()
    );
    assert_eq!(
        fixture.render_objects().get("RoleBinding", "kb-books")["subjects"][0]["name"],
        "app"
    );
    assert_eq!(fixture.render_database().supplied_accounts, ["app"]);
}

#[test]
fn backup_pvc_derives_from_stateful_set() {
    let objects = RenderFixture::new()
        .patch_database("/spec", "tolerations: [{operator: Exists}]")
        .render_objects();
    let mut stateful_set = objects.get_stateful_set().clone();
    stateful_set["spec"]["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"] =
        "1Gi".into();

    let pvc =
        backup::build_pvc(&stateful_set, "data", "data-books-main-2", Some("nightly")).unwrap();
    let expected = "{accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}, \
                    dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: \
                    nightly}}";
    assert_equals_yaml(&pvc["spec"], expected);
    assert_eq!(
        (
            pvc.get_label(labels::COMPONENT),
            pvc.get_label("kubeblocks.io/volume-type")
        ),
        (Some("main"), Some("data"))
    );
    assert_eq!(backup::build_pvc(&stateful_set, "logs", "any", None), None);
}

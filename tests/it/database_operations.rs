//! The database operator on real API servers and controllers. The node is simulated, so the
//! database has no roles and the test acts as the storage driver. Tests that need a running
//! database engine are in `tests/lab`.

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use crate::harness::{CommandOutput, TestHub, TestServer, wait_until};

const STORAGE_CLASSES: &str = "
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: fixed}
provisioner: simulated.pennant.dev
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: elastic}
provisioner: simulated.pennant.dev
allowVolumeExpansion: true
";

const VOLUME_SNAPSHOT_CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumesnapshots.snapshot.storage.k8s.io
  annotations: {api-approved.kubernetes.io: 'unapproved, for a test'}
spec:
  group: snapshot.storage.k8s.io
  scope: Namespaced
  names: {kind: VolumeSnapshot, plural: volumesnapshots}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

const DEFINITION_AND_POLICY: &str = "
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata: {name: plain}
spec:
  connectionCredential: {username: admin, password: $(RANDOM_PASSWD)}
  componentDefs:
  - name: main
    workloadType: Stateful
    service: {ports: [{name: main, port: 80}]}
    podSpec:
      containers:
      - name: main
        image: plain:1
        volumeMounts: [{name: data, mountPath: /data}, {name: log, mountPath: /log}]
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata: {name: store}
spec:
  resourceSelectors: [{apiVersion: apps.kubeblocks.io/v1alpha1, kind: Cluster}]
  placement: {clusterAffinity: {clusterNames: [live]}}
";

struct DatabaseFixture {
    hub: TestHub,
    member: TestServer,
}

impl DatabaseFixture {
    fn apply_database(&self, replicas: i32, size: &str) {
        let build_claim = |name, class| {
            let resources = json!({"requests": {"storage": size}});
            json!({
                "name": name,
                "spec": {
                    "accessModes": ["ReadWriteOnce"],
                    "storageClassName": class,
                    "resources": resources,
                },
            })
        };
        let claims = [build_claim("data", "fixed"), build_claim("log", "elastic")];
        let component = json!({
            "name": "main",
            "componentDefRef": "main",
            "replicas": replicas,
            "volumeClaimTemplates": claims,
        });
        self.hub.apply_objects(json!({
            "apiVersion": "apps.kubeblocks.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": "store"},
            "spec": {
                "clusterDefinitionRef": "plain",
                "terminationPolicy": "Halt",
                "componentSpecs": [component],
            },
        }));
    }

    fn run_db_command(&self, command: &str) -> CommandOutput {
        self.hub.run_pennant(
            &["db"]
                .into_iter()
                .chain(command.split(' '))
                .collect::<Vec<_>>(),
        )
    }

    /// Waits until `db status` prints every string in `expected`, ignoring column padding.
    fn wait_for_status(&self, expected: &[&str]) {
        wait_until("`db status` prints the expected text", || {
            let output = self
                .run_db_command("status store")
                .expect_success()
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            if expected.iter().all(|text| output.contains(text)) {
                Ok(())
            } else {
                Err(output)
            }
        });
    }

    fn get_pvc(&self, name: &str) -> Value {
        self.member
            .get_object("PersistentVolumeClaim", "default", name)
            .unwrap()
    }

    fn list_pod_uids(&self) -> Vec<String> {
        self.member
            .list_objects("Pod", "default")
            .iter()
            .map(|pod| pod.get_metadata_field("uid").to_owned())
            .collect()
    }

    fn start_operation(&self, command: &str) -> String {
        self.run_db_command(&format!("{command} --no-wait"))
            .expect_success()
            .trim()
            .trim_start_matches("databaseoperation/")
            .to_owned()
    }

    fn wait_for_phase(&self, operation: &str, phase: &str) {
        self.hub
            .wait_for_object("DatabaseOperation", "default", operation, |object| {
                object["status"]["phase"] == phase
            });
    }

    fn assert_invalid_operations_fail(&self) {
        for (command, expected_message) in [
            ("restart shop", "database \"shop\" not found"),
            (
                "restart store --cluster mars",
                "is not on member \"mars\", but on live",
            ),
            (
                "restart store --component proxy",
                "component \"proxy\" not found",
            ),
            ("switchover store", "the definition has no switchover"),
            ("backup store --name Not_A_Name", "spec.backup"),
            ("backup store --method job", "no backup command"),
            ("backup store", "does not serve VolumeSnapshots"),
            ("restore store --backup absent", "backup absent not found"),
            ("connect store", "has no supported engine"),
        ] {
            let stderr = self.run_db_command(command).expect_failure();
            assert!(stderr.contains(expected_message), "{command}: {stderr}");
        }
    }

    fn assert_snapshot_restore_across_hub_restart(&self) {
        self.member.apply_objects(VOLUME_SNAPSHOT_CRD);
        self.member.wait_for_resource("VolumeSnapshot");
        let backup = self.start_operation("backup store --name nightly");
        let initial_pod_uids = self.list_pod_uids();
        self.wait_for_phase(&backup, "Running");
        // The restore is queued behind the backup; otherwise it would find an incomplete backup.
        let restore = self.start_operation("restore store --backup nightly --overwrite");
        let claims = [
            "data-store-main-0",
            "log-store-main-0",
            "data-store-main-1",
            "log-store-main-1",
        ];
        for claim in claims {
            let name = format!("backup.nightly.{claim}");
            let has_source =
                |snapshot: &Value| snapshot["spec"]["source"]["persistentVolumeClaimName"] == claim;
            self.member
                .wait_for_object("VolumeSnapshot", "default", &name, has_source);
            if claim == claims[1] {
                self.hub.restart_controller();
            }
            self.member.patch_status(
                "VolumeSnapshot",
                "default",
                &name,
                json!({"readyToUse": true}),
            );
        }
        self.wait_for_phase(&backup, "Succeeded");
        // No PVC is deleted until every PVC has a snapshot of its current data.
        let is_pre_restore =
            |snapshot: &Value| snapshot.name().starts_with("backup.before-restore-");
        for claim in claims {
            let find_snapshot = || {
                let snapshots = self.member.list_objects("VolumeSnapshot", "default");
                snapshots
                    .into_iter()
                    .find(|snapshot| is_pre_restore(snapshot) && snapshot.name().ends_with(claim))
            };
            wait_until("the pre-restore snapshot exists", || {
                find_snapshot().is_some()
            });
            assert!(
                claims
                    .iter()
                    .all(|name| self.get_pvc(name)["spec"]["dataSource"].is_null())
            );
            let name = find_snapshot().unwrap().name().to_owned();
            self.member.patch_status(
                "VolumeSnapshot",
                "default",
                &name,
                json!({"readyToUse": true}),
            );
        }
        self.wait_for_phase(&restore, "Succeeded");
        wait_until("the pre-restore snapshots are deleted", || {
            !self
                .member
                .list_objects("VolumeSnapshot", "default")
                .iter()
                .any(is_pre_restore)
        });
        for claim in claims {
            assert_eq!(
                self.get_pvc(claim)["spec"]["dataSource"]["name"],
                format!("backup.nightly.{claim}")
            );
        }
        assert!(
            self.list_pod_uids().len() == 2
                && self
                    .list_pod_uids()
                    .iter()
                    .all(|uid| !initial_pod_uids.contains(uid))
        );
        assert!(
            self.run_db_command("restore store --backup nightly")
                .expect_failure()
                .contains("requires spec.overwrite")
        );
        assert!(
            self.run_db_command("backup store --name late --timeout 3s")
                .expect_failure()
                .contains("timed out")
        );
    }

    fn assert_partial_pvc_expansion(&self) {
        self.apply_database(2, "2Gi");
        self.wait_for_status(&[
            "Abnormal 2/2",
            "the member rejected PersistentVolumeClaim data-store-main-0",
        ]);
        let get_storage_request =
            |name| self.get_pvc(name)["spec"]["resources"]["requests"]["storage"].clone();
        wait_until("the expandable PVC is resized", || {
            get_storage_request("log-store-main-1") == "2Gi"
        });
        assert_eq!(get_storage_request("data-store-main-1"), "1Gi");

        let initial_pod_uids = self.list_pod_uids();
        assert!(
            self.run_db_command("restart store")
                .expect_success()
                .contains("restarted 2 pods")
        );
        assert!(
            self.list_pod_uids()
                .iter()
                .all(|uid| !initial_pod_uids.contains(uid))
        );
        self.apply_database(1, "2Gi");
        self.wait_for_status(&["1/1", "retained PVCs: data-store-main-1, log-store-main-1"]);
    }
}

#[test]
fn operator_backs_up_restores_resizes_and_restarts_database() {
    let fixture = DatabaseFixture {
        member: TestServer::start_member_with_node("live"),
        hub: TestHub::start_without_members(),
    };
    fixture.member.apply_objects(STORAGE_CLASSES);
    fixture.hub.add_member(&fixture.member);
    fixture.hub.apply_objects(DEFINITION_AND_POLICY);
    fixture.apply_database(2, "1Gi");
    fixture.wait_for_status(&["store live main Running 2/2"]);
    assert!(
        fixture
            .run_db_command("credentials store")
            .expect_success()
            .contains("username: admin\n")
    );

    fixture.assert_invalid_operations_fail();
    fixture.assert_snapshot_restore_across_hub_restart();
    fixture.assert_partial_pvc_expansion();
}

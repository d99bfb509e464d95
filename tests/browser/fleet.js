// A local fleet in a temporary directory, and the processes that the tests put around it.

import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import https from "node:https";
import net from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

/** Long enough for a heavily loaded machine. */
export const TIMEOUT_MS = Number(process.env.TIMEOUT_MS ?? 90_000);
const PENNANT = process.env.PENNANT ?? "pennant";

/**
 * Returns the first truthy result of `check`.
 * @template T
 * @param {string} description
 * @param {() => T | Promise<T>} check
 */
export async function waitUntil(description, check) {
  for (const deadline = Date.now() + TIMEOUT_MS; Date.now() < deadline; await sleep(100)) {
    const result = await check();
    if (result) return result;
  }
  throw new Error(`timed out waiting until ${description}`);
}

/**
 * Starts `server` on a free loopback port, and returns the port.
 * @param {net.Server} server
 */
export async function listenOnLoopback(server) {
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  return /** @type {net.AddressInfo} */ (server.address()).port;
}

/** Forwards connections to a loopback port, while it is connected. */
export class TcpProxy {
  /** @type {Set<net.Socket>} */
  #sockets = new Set();
  #isConnected = true;

  /** @param {number} targetPort */
  async start(targetPort) {
    const server = net.createServer((client) => {
      if (!this.#isConnected) return void client.destroy();
      const target = net.connect(targetPort, "127.0.0.1");
      for (const [source, destination] of [[client, target], [target, client]]) {
        this.#sockets.add(source);
        source.on("error", () => {}).on("close", () => destination.destroy());
        source.pipe(destination);
      }
    });
    return listenOnLoopback(server);
  }

  /** @param {boolean} isConnected */
  setConnected(isConnected) {
    this.#isConnected = isConnected;
    if (!isConnected) for (const socket of this.#sockets) socket.destroy();
  }

  /** @param {boolean} isPaused Whether the open connections forward nothing. */
  setPaused(isPaused) {
    for (const socket of this.#sockets) socket[isPaused ? "pause" : "resume"]();
  }
}

export class LocalFleet {
  directory = mkdtempSync(join(tmpdir(), "pennant-ui-"));
  /** @type {import("node:child_process").ChildProcess[]} */
  #uiProcesses = [];
  #environment = {
    ...process.env,
    PENNANT_FLEET_DIR: join(this.directory, "fleet"),
    KUBECONFIG: this.getFilePath("hub", "kubeconfig"),
  };

  /**
   * @param {string} cluster
   * @param {string} name
   */
  getFilePath(cluster, name) {
    return join(this.directory, "fleet", cluster, name);
  }

  /** @param {string} cluster */
  readKubeconfig(cluster) {
    return JSON.parse(readFileSync(this.getFilePath(cluster, "kubeconfig"), "utf8"));
  }

  /**
   * Writes a file in the temporary directory, and returns its path.
   * @param {string} name
   * @param {unknown} content A string, or a value to write as JSON.
   */
  writeFile(name, content) {
    const path = join(this.directory, name);
    writeFileSync(path, typeof content === "string" ? content : JSON.stringify(content));
    return path;
  }

  /**
   * Returns the standard output.
   * @param {string[]} args
   */
  async runPennant(...args) {
    return (await promisify(execFile)(PENNANT, args, { env: this.#environment })).stdout;
  }

  /** @param {object[]} items */
  async applyObjects(...items) {
    await this.runPennant("apply", "-f", this.writeFile("objects.json", { apiVersion: "v1", kind: "List", items }));
  }

  /**
   * Sends a request to the API server of `cluster` as its administrator. A PATCH is a merge patch.
   * @param {string} cluster
   * @param {string} method
   * @param {string} path
   * @param {object} [body]
   * @returns {Promise<any>}
   */
  async sendRequest(cluster, method, path, body) {
    const { clusters, users } = this.readKubeconfig(cluster);
    const request = https.request(clusters[0].cluster.server + path, {
      method,
      agent: false,
      ca: readFileSync(this.getFilePath(cluster, "ca.crt")),
      headers: {
        authorization: `Bearer ${users[0].user.token}`,
        "content-type": method === "PATCH" ? "application/merge-patch+json" : "application/json",
      },
    });
    const [response] = await once(request.end(body && JSON.stringify(body)), "response");
    const content = await text(response);
    if (response.statusCode >= 300) throw new Error(`${method} ${path} on ${cluster}: ${content}`);
    return JSON.parse(content);
  }

  /**
   * Runs `pennant` with `args`, which start with `ui`, and returns its process and the first line of its standard output.
   * @param {string[]} args
   */
  async startUi(...args) {
    const child = spawn(PENNANT, [...args, "--no-open"], { env: this.#environment });
    this.#uiProcesses.push(child);
    const stderr = text(child.stderr);
    for await (const url of createInterface({ input: child.stdout })) {
      return { child, url, origin: new URL(url).origin };
    }
    throw new Error(`pennant ui exited: ${await stderr}`);
  }

  /**
   * Gives the simulated node of `member` a kubelet that answers each log request with `getLog()`.
   * @param {string} member
   * @param {() => string} getLog
   */
  async startMockKubelet(member, getLog) {
    const [cert, key] = ["serving.crt", "serving.key"].map((name) => readFileSync(this.getFilePath(member, name)));
    const server = https.createServer({ cert, key }, (_, response) => {
      response.setHeader("connection", "close").end(getLog());
    });
    const status = {
      addresses: [{ type: "InternalIP", address: "127.0.0.1" }],
      daemonEndpoints: { kubeletEndpoint: { Port: await listenOnLoopback(server) } },
    };
    await this.sendRequest(member, "PATCH", "/api/v1/nodes/simulated/status", { status });
    const metadata = { labels: { "pennant.dev/simulated": null } };
    await this.sendRequest("hub", "PATCH", `/apis/cluster.karmada.io/v1alpha1/clusters/${member}`, { metadata });
  }

  async stop() {
    for (const child of this.#uiProcesses) child.kill();
    await this.runPennant("down");
    rmSync(this.directory, { recursive: true, force: true });
  }
}

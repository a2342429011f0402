# PD, TiKV and two front ends on one machine, at 127.0.0.1:6379 and 127.0.0.1:6380. With one replica of the
# data, this is for trying Rutile and for development. docs/installing.md says how to run it.
name: rutile

x-front-end: &front-end
  build: ..
  command: [/etc/rutile.conf]
  configs:
    - source: rutile
      target: /etc/rutile.conf
  networks: [default, store]
  depends_on: [tikv]
  # A front end exits if the cluster is not ready in time.
  restart: unless-stopped
  stop_grace_period: 60s
  ulimits:
    nofile: 65536
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  pd:
    image: pingcap/pd:v8.5.1
    command:
      - --name=pd
      - --data-dir=/data/pd
      - --client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://pd:2379
      - --peer-urls=http://0.0.0.0:2380
      - --advertise-peer-urls=http://pd:2380
      - --initial-cluster=pd=http://pd:2380
    volumes: ["pd:/data"]
    networks: [store]
    restart: unless-stopped

  tikv:
    image: pingcap/tikv:v8.5.1
    command:
      - --data-dir=/data/tikv
      - --pd-endpoints=pd:2379
      - --addr=0.0.0.0:20160
      - --advertise-addr=tikv:20160
    volumes: ["tikv:/data"]
    networks: [store]
    depends_on: [pd]
    restart: unless-stopped
    # TiKV refuses to start with a low limit.
    ulimits:
      nofile: 262144

  rutile-1:
    <<: *front-end
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["rutile-1:/data"]

  rutile-2:
    <<: *front-end
    ports: ["127.0.0.1:6380:6379"]
    volumes: ["rutile-2:/data"]

configs:
  # A file keeps the password out of the process list. After a colon, a value needs no quoting.
  rutile:
    content: |
      pd pd:2379
      bind 0.0.0.0
      requirepass : ${RUTILE_PASSWORD:?set RUTILE_PASSWORD to the password that clients are to use}

networks:
  # PD and TiKV ask for no password, so they publish no port and have no route out.
  store:
    internal: true

volumes:
  pd:
  tikv:
  # For the snapshots that SAVE writes.
  rutile-1:
  rutile-2:

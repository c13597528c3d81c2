. selftests/common/lib.sh; . selftests/common/workloads.sh; set +e; verbs=/root/.cache/rdmastress/output/0f40b4b694e6/verbs-81b3e09ac9b1/verbs
P=/sys/module/rdma_rxe/parameters
show() { jq -c '{v:.verdict, f:[.findings[]|{summary,stack:.stack[0:4]}], r:(.runs[0]|{reason,marks,tracked_ms,notes}),e:.errors}' ; }
track() { echo "== $*"; s=$SECONDS; echo "track until=verdict settle=2 timeout=100 format=json" >/dev/rdmastress & w=$!; while kill -0 $w 2>/dev/null; do "$@" >/dev/null; exec 3<>/dev/rdmastress; echo mark >&3; grep -q 'settled: \(true\|yes\)' <&3 && break; done; exec 3>&-; wait $w; show </dev/rdmastress; echo "$((SECONDS-s)) s"; }
cyc() { echo "== cycle plant $1"; s=$SECONDS; echo $1 >$P/plant; echo "cycle settle=1 format=json" >/dev/rdmastress; show </dev/rdmastress;  echo "$((SECONDS-s)) s"; }
cyc 0
track verbs_loop cq,qp,mr 100
echo "track interval=1 timeout=3" >/dev/rdmastress; cat /dev/rdmastress
for p in 2 6 8 9; do cyc $p; done
echo 5 >$P/plant; track verbs_loop cq 500
dmesg | grep -A25 -E "WARNING|BUG" | head -60

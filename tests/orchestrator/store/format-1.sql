BEGIN TRANSACTION;
CREATE TABLE alerts (key TEXT PRIMARY KEY, at DOUBLE PRECISION NOT NULL);
CREATE TABLE branches (
    run TEXT, tenant TEXT, path TEXT,
    spent BIGINT NOT NULL DEFAULT 0, assumed BIGINT NOT NULL DEFAULT 0,
    calls BIGINT NOT NULL DEFAULT 0, breaches BIGINT NOT NULL DEFAULT 0,
    key TEXT NOT NULL DEFAULT '', role TEXT NOT NULL DEFAULT '', share BIGINT, reason TEXT,
    adaptations TEXT NOT NULL DEFAULT '[]', opened DOUBLE PRECISION NOT NULL DEFAULT 0, closed DOUBLE PRECISION,
    PRIMARY KEY (run, tenant, path)
);
INSERT INTO "branches" VALUES('finished','acme','synthesizer',204000000,0,1,0,'synthesizer ','synthesizer',1997966000000,'completed','[]',1.57783680003742241863e+09,1.57783680006872344017e+09);
INSERT INTO "branches" VALUES('finished','acme','planner',606000000,0,1,0,'planner ','planner',320000000000,'completed','[]',1.57783680003745388985e+09,1.57783680005795788766e+09);
INSERT INTO "branches" VALUES('finished','acme','worker-1',714000000,0,2,0,'worker-1 86d78b52463d0104d1d289cb','worker',720000000000,'completed','[]',1.57783680005814719196e+09,1.57783680006600975989e+09);
INSERT INTO "branches" VALUES('finished','acme','worker-2',714000000,0,2,0,'worker-2 14106e2eae74ebe6eef7a1ae','worker',720000000000,'completed','[]',1.57783680005820965762e+09,1.57783680006622624393e+09);
INSERT INTO "branches" VALUES('interrupted','acme','synthesizer',0,0,0,0,'synthesizer ','synthesizer',240000000000,NULL,'[]',1.57783680008875465397e+09,NULL);
INSERT INTO "branches" VALUES('interrupted','acme','planner',606000000,0,1,0,'planner ','planner',320000000000,'completed','[]',1.57783680008879137034e+09,1.57783680009040856362e+09);
INSERT INTO "branches" VALUES('interrupted','acme','worker-1',714000000,0,2,0,'worker-1 86d78b52463d0104d1d289cb','worker',720000000000,'completed','[]',1.57783680009054112433e+09,1.57783680009453868868e+09);
INSERT INTO "branches" VALUES('interrupted','acme','worker-2',297000000,0,1,0,'worker-2 14106e2eae74ebe6eef7a1ae','worker',720000000000,NULL,'[]',1.57783680009059143066e+09,NULL);
CREATE TABLE calls (
    id TEXT PRIMARY KEY, run TEXT NOT NULL, tenant TEXT NOT NULL, feature TEXT NOT NULL, agent TEXT NOT NULL,
    provider TEXT NOT NULL, model TEXT NOT NULL, kind TEXT NOT NULL, hold BIGINT NOT NULL, attempt BIGINT NOT NULL,
    input_bound BIGINT NOT NULL, output_limit BIGINT NOT NULL, declared BIGINT NOT NULL, prices TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL, rates TEXT,
    charge BIGINT NOT NULL, basis TEXT NOT NULL, outcome TEXT NOT NULL, error TEXT, usage TEXT,
    ended DOUBLE PRECISION NOT NULL
);
INSERT INTO "calls" VALUES('call_1a2d119da3dde4be98d77b0_1','finished','acme','','planner','openai-chat','scripted','structured',128703000000,0,1941,8192,0,'override',1.57783680003768730167e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',606000000,'measured','completed',NULL,'[167,7,0,0,0,0,null,false]',1.57783680005531978612e+09);
INSERT INTO "calls" VALUES('call_1a2d119da3dde4be98d77b0_2','finished','acme','','worker-1','openai-chat','scripted','text',128181000000,0,1767,8192,0,'override',1.57783680005846643442e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',297000000,'measured','completed',NULL,'[79,4,0,0,0,0,null,false]',1.57783680006267380715e+09);
INSERT INTO "calls" VALUES('call_1a2d119da3dde4be98d77b0_3','finished','acme','','worker-2','openai-chat','scripted','text',128181000000,0,1767,8192,0,'override',1.57783680005856776235e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',297000000,'measured','completed',NULL,'[79,4,0,0,0,0,null,false]',1.5778368000631453991e+09);
INSERT INTO "calls" VALUES('call_1a2d119da3dde4be98d77b0_4','finished','acme','','worker-1','openai-chat','scripted','text',123699000000,0,273,8192,0,'override',1.57783680006299543378e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',417000000,'measured','completed',NULL,'[129,2,0,0,0,0,null,false]',1.57783680006558609011e+09);
INSERT INTO "calls" VALUES('call_1a2d119da3dde4be98d77b0_5','finished','acme','','worker-2','openai-chat','scripted','text',123699000000,0,273,8192,0,'override',1.57783680006326961515e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',417000000,'measured','completed',NULL,'[129,2,0,0,0,0,null,false]',1.5778368000661730766e+09);
INSERT INTO "calls" VALUES('call_1a2d119da3dde4be98d77b0_6','finished','acme','','synthesizer','openai-chat','scripted','text',124413000000,0,511,8192,0,'override',1.57783680006699943542e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',204000000,'measured','completed',NULL,'[48,4,0,0,0,0,null,false]',1.57783680006866097451e+09);
INSERT INTO "calls" VALUES('call_1a2d119da6fd8a7439cee1f_1','interrupted','acme','','planner','openai-chat','scripted','structured',128703000000,0,1941,8192,0,'override',1.5778368000889725685e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',606000000,'measured','completed',NULL,'[167,7,0,0,0,0,null,false]',1.57783680009014034271e+09);
INSERT INTO "calls" VALUES('call_1a2d119da6fd8a7439cee1f_2','interrupted','acme','','worker-1','openai-chat','scripted','text',128181000000,0,1767,8192,0,'override',1.57783680009127593043e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',297000000,'measured','completed',NULL,'[79,4,0,0,0,0,null,false]',1577836800.09275);
INSERT INTO "calls" VALUES('call_1a2d119da6fd8a7439cee1f_3','interrupted','acme','','worker-2','openai-chat','scripted','text',128181000000,0,1767,8192,0,'override',1.57783680009139513963e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',297000000,'measured','completed',NULL,'[79,4,0,0,0,0,null,false]',1.57783680009303355212e+09);
INSERT INTO "calls" VALUES('call_1a2d119da6fd8a7439cee1f_4','interrupted','acme','','worker-1','openai-chat','scripted','text',123699000000,0,273,8192,0,'override',1.57783680009293842318e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]',417000000,'measured','completed',NULL,'[129,2,0,0,0,0,null,false]',1.57783680009444904324e+09);
CREATE TABLE claims (
    run TEXT, tenant TEXT, branch TEXT, token TEXT NOT NULL UNIQUE, lease TEXT, epoch BIGINT NOT NULL,
    PRIMARY KEY (run, tenant, branch)
);
INSERT INTO "claims" VALUES('finished','acme','','beba36257b778351deae3156',NULL,0);
INSERT INTO "claims" VALUES('interrupted','acme','','085f7b733e2fb79922f0e501','5990255c5c0980e9',0);
CREATE TABLE earmark_store (format BIGINT NOT NULL, purpose TEXT);
INSERT INTO "earmark_store" VALUES(1,'runtime');
CREATE TABLE feature_caps (tenant TEXT, feature TEXT, run_cap BIGINT NOT NULL, PRIMARY KEY (tenant, feature));
CREATE TABLE holds (
    id TEXT PRIMARY KEY, run TEXT NOT NULL, tenant TEXT NOT NULL, feature TEXT NOT NULL, agent TEXT NOT NULL,
    provider TEXT NOT NULL, model TEXT NOT NULL, kind TEXT NOT NULL, hold BIGINT NOT NULL, attempt BIGINT NOT NULL,
    input_bound BIGINT NOT NULL, output_limit BIGINT NOT NULL, declared BIGINT NOT NULL, prices TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL, rates TEXT,
    lease TEXT NOT NULL, claim TEXT
);
INSERT INTO "holds" VALUES('call_1a2d119da6fd8a7439cee1f_5','interrupted','acme','','worker-2','openai-chat','scripted','text',123699000000,0,273,8192,0,'override',1.57783680009311509133e+09,'[3000000,15000000,3000000,3000000,6000000,10000000000]','5990255c5c0980e9','085f7b733e2fb79922f0e501');
CREATE TABLE journal (
    run TEXT, tenant TEXT, path TEXT, key TEXT, data BYTEA NOT NULL, PRIMARY KEY (run, tenant, path, key)
);
INSERT INTO "journal" VALUES('finished','acme','planner','end',CAST('{"name":"planner","stop_reason":"completed","message":"","text":"{\"tasks\":[{\"task\":\"dig 1\",\"role\":null,\"after\":[],\"weight\":1.0,\"optional\":false},{\"task\":\"dig 2\",\"role\":null,\"after\":[],\"weight\":1.0,\"optional\":false}]}","steps":1,"answered":true,"messages":[{"kind":"user","text":"Plan this task: Go.\n\nThe budget pays for 4 tasks at most.","attachments":[]},{"kind":"reply","text":"{\"tasks\":[\"dig 1\",\"dig 2\"]}","tool_calls":[],"finish":"complete","usage":[167,7,0,0,0,0,null,false],"cost":"0.000606"}]}' AS BLOB));
INSERT INTO "journal" VALUES('finished','acme','worker-1','end',CAST('{"name":"worker","stop_reason":"completed","message":"","text":"FACT-1","steps":2,"answered":true,"messages":[{"kind":"user","text":"The team''s goal: Go.\n\nYour task: dig 1","attachments":[]},{"kind":"reply","text":"","tool_calls":[["call_2_0","dig","{\"page\":1}"]],"finish":"complete","usage":[79,4,0,0,0,0,null,false],"cost":"0.000297"},{"kind":"tool_results","results":[["call_2_0","FACT-1",false]]},{"kind":"reply","text":"FACT-1","tool_calls":[],"finish":"complete","usage":[129,2,0,0,0,0,null,false],"cost":"0.000417"}]}' AS BLOB));
INSERT INTO "journal" VALUES('finished','acme','worker-2','end',CAST('{"name":"worker","stop_reason":"completed","message":"","text":"FACT-2","steps":2,"answered":true,"messages":[{"kind":"user","text":"The team''s goal: Go.\n\nYour task: dig 2","attachments":[]},{"kind":"reply","text":"","tool_calls":[["call_3_0","dig","{\"page\":2}"]],"finish":"complete","usage":[79,4,0,0,0,0,null,false],"cost":"0.000297"},{"kind":"tool_results","results":[["call_3_0","FACT-2",false]]},{"kind":"reply","text":"FACT-2","tool_calls":[],"finish":"complete","usage":[129,2,0,0,0,0,null,false],"cost":"0.000417"}]}' AS BLOB));
INSERT INTO "journal" VALUES('finished','acme','synthesizer','end',CAST('{"name":"synthesizer","stop_reason":"completed","message":"","text":"FACT-1 FACT-2","steps":1,"answered":true,"messages":[{"kind":"user","text":"Task: Go.\n\nFindings:\n\n## worker-1: dig 1\nFACT-1\n\n## worker-2: dig 2\nFACT-2\n\nNow write the answer.","attachments":[]},{"kind":"reply","text":"FACT-1 FACT-2","tool_calls":[],"finish":"complete","usage":[48,4,0,0,0,0,null,false],"cost":"0.000204"}]}' AS BLOB));
INSERT INTO "journal" VALUES('finished','acme','run','result',CAST('{"status":"complete","text":"FACT-1 FACT-2","notes":[],"unfunded":[],"messages":[{"kind":"user","text":"Go.","attachments":[]},{"kind":"reply","text":"FACT-1 FACT-2","tool_calls":[],"finish":"complete","usage":null,"cost":"0"}]}' AS BLOB));
INSERT INTO "journal" VALUES('interrupted','acme','planner','end',CAST('{"name":"planner","stop_reason":"completed","message":"","text":"{\"tasks\":[{\"task\":\"dig 1\",\"role\":null,\"after\":[],\"weight\":1.0,\"optional\":false},{\"task\":\"dig 2\",\"role\":null,\"after\":[],\"weight\":1.0,\"optional\":false}]}","steps":1,"answered":true,"messages":[{"kind":"user","text":"Plan this task: Go.\n\nThe budget pays for 4 tasks at most.","attachments":[]},{"kind":"reply","text":"{\"tasks\":[\"dig 1\",\"dig 2\"]}","tool_calls":[],"finish":"complete","usage":[167,7,0,0,0,0,null,false],"cost":"0.000606"}]}' AS BLOB));
INSERT INTO "journal" VALUES('interrupted','acme','worker-2','1:reply',CAST('{"reply":{"kind":"reply","text":"","tool_calls":[["call_3_0","dig","{\"page\":2}"]],"finish":"complete","usage":[79,4,0,0,0,0,null,false],"cost":"0.000297"},"steps":1,"items":[],"request":"scripted 1568220619 1767","bound":[1767,8192],"ending":null}' AS BLOB));
INSERT INTO "journal" VALUES('interrupted','acme','worker-2','opening',CAST('[{"kind":"user","text":"The team''s goal: Go.\n\nYour task: dig 2","attachments":[]}]' AS BLOB));
INSERT INTO "journal" VALUES('interrupted','acme','worker-2','2:result 0',CAST('["FACT-2",false,0]' AS BLOB));
INSERT INTO "journal" VALUES('interrupted','acme','worker-1','end',CAST('{"name":"worker","stop_reason":"completed","message":"","text":"FACT-1","steps":2,"answered":true,"messages":[{"kind":"user","text":"The team''s goal: Go.\n\nYour task: dig 1","attachments":[]},{"kind":"reply","text":"","tool_calls":[["call_2_0","dig","{\"page\":1}"]],"finish":"complete","usage":[79,4,0,0,0,0,null,false],"cost":"0.000297"},{"kind":"tool_results","results":[["call_2_0","FACT-1",false]]},{"kind":"reply","text":"FACT-1","tool_calls":[],"finish":"complete","usage":[129,2,0,0,0,0,null,false],"cost":"0.000417"}]}' AS BLOB));
CREATE TABLE keys (
    id TEXT PRIMARY KEY, digest TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, run TEXT, feature TEXT,
    created DOUBLE PRECISION NOT NULL, revoked DOUBLE PRECISION
);
CREATE TABLE leases (
    id TEXT PRIMARY KEY, host TEXT NOT NULL, pid BIGINT NOT NULL, born DOUBLE PRECISION NOT NULL,
    expires DOUBLE PRECISION NOT NULL
);
INSERT INTO "leases" VALUES('5990255c5c0980e9','elsewhere',1,0.0,1.577836830086224556e+09);
CREATE TABLE runs (
    run TEXT, tenant TEXT, feature TEXT NOT NULL DEFAULT '', status TEXT NOT NULL DEFAULT 'open',
    spent BIGINT NOT NULL DEFAULT 0, assumed BIGINT NOT NULL DEFAULT 0,
    calls BIGINT NOT NULL DEFAULT 0, breaches BIGINT NOT NULL DEFAULT 0,
    asked BIGINT, cap BIGINT, lease TEXT, queued DOUBLE PRECISION, fingerprint TEXT,
    finished BIGINT NOT NULL DEFAULT 0, pruned BIGINT NOT NULL DEFAULT 0, useful BIGINT,
    started DOUBLE PRECISION NOT NULL DEFAULT 0, updated DOUBLE PRECISION NOT NULL DEFAULT 0,
    ran_out TEXT NOT NULL DEFAULT '', planner_spent BIGINT, worker_spent BIGINT, workers BIGINT, synthesis_spent BIGINT,
    PRIMARY KEY (run, tenant)
);
INSERT INTO "runs" VALUES('finished','acme','','complete',2238000000,0,6,0,2000000000000,2000000000000,NULL,NULL,'planner=bb8128d9ea8a7584d7985fae,worker=fed566737a7eaad03d9cbd7f,synthesizer=aa0d19992a2100fde121eee0,task=4ba9c7ef6fa75560dbf1c830',1,0,NULL,1.57783680003561854361e+09,1.5778368000690462589e+09,'',606000000,714000000,2,204000000);
INSERT INTO "runs" VALUES('interrupted','acme','','running',1617000000,0,4,0,2000000000000,2000000000000,'5990255c5c0980e9',NULL,'planner=bb8128d9ea8a7584d7985fae,worker=fed566737a7eaad03d9cbd7f,synthesizer=aa0d19992a2100fde121eee0,task=4ba9c7ef6fa75560dbf1c830',0,0,NULL,1.57783680008622455596e+09,1.57783680008622455596e+09,'',NULL,NULL,NULL,NULL);
CREATE TABLE spend (
    tenant TEXT, day BIGINT, feature TEXT,
    spent BIGINT NOT NULL, assumed BIGINT NOT NULL, calls BIGINT NOT NULL, breaches BIGINT NOT NULL,
    PRIMARY KEY (tenant, day, feature)
);
INSERT INTO "spend" VALUES('acme',18262,'',3855000000,0,10,0);
CREATE TABLE tenants (
    name TEXT PRIMARY KEY, budget BIGINT, period TEXT NOT NULL, run_cap BIGINT, agent_cap BIGINT, call_cap BIGINT
);
INSERT INTO "tenants" VALUES('acme',50000000000000,'lifetime',NULL,NULL,NULL);
CREATE INDEX runs_by_start ON runs (started);
CREATE INDEX runs_to_prune ON runs (updated) WHERE pruned = 0;
CREATE INDEX runs_under_way ON runs (tenant) WHERE lease IS NOT NULL;
CREATE INDEX claims_under_way ON claims (lease) WHERE lease IS NOT NULL;
CREATE INDEX calls_by_run ON calls (run, tenant, at);
CREATE INDEX calls_to_review ON calls (at) WHERE basis = 'assumed' OR charge > hold;
COMMIT;

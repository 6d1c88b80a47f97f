CREATE TABLE "widgets" (
	"id" bigserial PRIMARY KEY NOT NULL,
	"name" text NOT NULL
);
--> statement-breakpoint
INSERT INTO "widgets" ("name") VALUES ('first');

CREATE TABLE "customers" (
	"id" bigserial PRIMARY KEY NOT NULL
);
--> statement-breakpoint
CREATE TABLE "orders" (
	"id" bigserial PRIMARY KEY NOT NULL,
	"code" text NOT NULL,
	"note" text
);
--> statement-breakpoint
CREATE INDEX "orders_note" ON "orders" USING btree ("note");
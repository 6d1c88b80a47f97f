class IndexWidgets < ActiveRecord::Migration[6.1]
  disable_ddl_transaction!

  def change
    add_index :widgets, :name, name: "widgets_name", algorithm: :concurrently, if_not_exists: true
  end
end
